"""Provides process, thread and logging utilities."""
