"""The wire protocol between the clock and the other actors: message schemas, view encoding and agent identity."""
