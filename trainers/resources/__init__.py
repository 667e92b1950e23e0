"""Manages memory and selects the inference back end."""
