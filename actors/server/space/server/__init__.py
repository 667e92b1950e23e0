"""The server package of the Space. OpenEnv requires it at this path."""
