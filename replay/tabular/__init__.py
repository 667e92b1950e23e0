"""Converts logged episodes to tables with one row per seat and step."""
