"""Measures that come from outside the replay of the game: belief probes, users' scorers and reported usage."""
