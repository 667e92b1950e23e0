"""Implements the self-play league."""
