"""Starts, sizes and queries the vLLM servers on which agents and training generate."""
