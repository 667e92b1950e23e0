"""Isolates the agents, opponents and prompts that users write from one another, and fingerprints their code."""
