"""Defines the event log, and reads and writes its SQLite files."""
