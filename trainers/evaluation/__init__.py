"""Evaluates the adapters of a training run."""
