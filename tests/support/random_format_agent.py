"""An agent whose replies cover every format: actions, tagged text, untagged text and invalid locations."""

from speedrun import Action


def random_format_agent(observation):
    """Return a random reply. The committed transcript and log depend on the order of the samples."""
    sample_uniform = observation.random.random
    location = ["office", "office", "social", "gym", "home", "moon"][int(sample_uniform() * 6)]
    strategy = "defect" if sample_uniform() < 0.25 else "cooperate"
    offer = int(sample_uniform() * 5)
    signal = "trade" if sample_uniform() < 0.5 else "help"
    action = Action(location, strategy, offer, signal)
    if sample_uniform() < 0.6:
        return action
    if sample_uniform() < 0.7:
        return action.to_text()
    return action.to_text().removeprefix("<action>")


# The name under which the committed transcript and log record this agent.
random_format_agent.agent_name = "erratic"
