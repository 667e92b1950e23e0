"""The components of the `openai:` agent, which `actors.backends.openai_agent` combines."""
