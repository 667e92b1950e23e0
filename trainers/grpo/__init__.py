"""Implements the GRPO phase and its supply of prompts."""
