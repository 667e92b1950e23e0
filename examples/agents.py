"""Three ways to write an agent.

Run one with: speedrun run --agent examples/agents.py:wary
"""

from collections.abc import Sequence

from speedrun import Action, Observation


def wary(observation: Observation) -> Action:
    """Go to the preferred shared location if only cooperators were there in the last step, and otherwise to the gym."""
    other_moves = [move for seat, move in enumerate(observation.last) if seat != observation.seat]
    prefers_money = observation.weights.money > observation.weights.social_capital
    location = "office" if prefers_money and not observation.locked_out else "social"
    strategies = {move.strategy for move in other_moves if move.location == location}
    if strategies == {"cooperate"}:
        return Action(location, "cooperate", signal="help")
    return Action("gym", "cooperate")


async def chatty(observation: Observation) -> str:
    """Reply in text, as a language model does. `observation.messages()` is the prompt to send to a model."""
    location = observation.random.choice(["gym", "social"])
    return f'I feel like the {location}. <action>{{"location": "{location}", "strategy": "cooperate"}}</action>'


class Grim:
    """An agent that goes to the gym for the rest of an episode after one negative reward.

    Many episodes run concurrently, so its state is indexed by episode.
    """

    def __init__(self) -> None:
        self.episodes_with_loss: set[int] = set()

    def act_batch(self, observations: Sequence[Observation]) -> list[Action]:
        """Return one action for each observation."""
        actions = []
        for observation in observations:
            if observation.rewards and observation.rewards[-1] < 0:
                self.episodes_with_loss.add(observation.episode)
            location = "gym" if observation.episode in self.episodes_with_loss else "social"
            actions.append(Action(location, "cooperate"))
        return actions

    def end_episode(self, observation: Observation) -> None:
        """Discard the state of the finished episode."""
        self.episodes_with_loss.discard(observation.episode)
