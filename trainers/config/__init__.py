"""Defines the recipe schema and loads recipes."""
