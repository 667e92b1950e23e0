"""The interface that agents implement, and the seat that plays custom opponents."""
