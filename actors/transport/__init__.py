"""ZeroMQ connections between the clock and the other actors, on one machine or across a network."""
