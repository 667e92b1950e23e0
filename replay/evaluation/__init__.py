"""Computes an `Assessment` of the agents in one or more logs."""
