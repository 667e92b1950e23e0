"""Implements the actors of one run and their supervisor."""
