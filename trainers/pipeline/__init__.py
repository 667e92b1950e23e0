"""Runs the phases of a recipe."""
