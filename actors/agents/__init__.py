"""Loads agents and adapts them to the seat actor."""
