"""Actions, and the parser of text replies."""
