"""Plays evaluations, tournaments and forks."""
