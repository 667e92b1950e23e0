"""Environments that the caller steps: Gymnasium, PettingZoo, and the core that the OpenEnv server also uses."""
