"""Counts behavior in replayed episodes, and computes standard errors and confidence intervals."""
