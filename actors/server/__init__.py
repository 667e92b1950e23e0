"""The OpenEnv server and its typed client, `actors.server.client`. Both require the `openenv` extra."""
