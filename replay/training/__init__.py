"""Turns a log into training rows, and scores completions by replaying it."""
