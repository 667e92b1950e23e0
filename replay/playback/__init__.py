"""Replays logged episodes to verify them, summarize them and rebuild their decisions."""
