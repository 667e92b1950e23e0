"""The Pydantic models of the actions and observations that the OpenEnv server exchanges with its clients.

The field names are the wire format. The class names, docstrings and field descriptions are published at `/schema`.
"""

from typing import Any

from openenv.core.env_server import Action, Observation
from pydantic import BaseModel, ConfigDict, Field, SkipValidation


class SpeedRunAction(Action):  # type: ignore[misc]
    """One step's action: either `text`, or `location` and `strategy` with an optional `offer` and `signal`.

    In a talk round it is either `text` or `messages`.

    A value that the game does not know is scored as an invalid action. An unknown key, or an action in both forms or in
    neither, is an error that does not advance the episode.
    """

    # Pydantic's validation is disabled because OpenEnv's client does not show its details. The game checks the values,
    # and the session reports unknown keys.
    model_config = ConfigDict(extra="allow")

    metadata: SkipValidation[dict[str, Any]] = Field(default_factory=dict, description="Ignored.")
    text: SkipValidation[str | None] = Field(
        None, description="A language model's reply, which should contain <action>{...}</action>."
    )
    location: SkipValidation[str | None] = Field(None, description="One of office, home, gym and social.")
    strategy: SkipValidation[str | None] = Field(None, description="Either cooperate or defect.")
    offer: SkipValidation[int | None] = Field(None, description="The number of game tokens to offer. The default is 0.")
    signal: SkipValidation[str | None] = Field(None, description="One of none (the default), help, trade and back-off.")
    messages: SkipValidation[list[dict[str, Any]] | None] = Field(
        None,
        description="In a talk round, the messages to send, each with any of to, text, promise, claim and request.",
    )
    forecast: SkipValidation[dict[str, float] | None] = Field(
        None,
        description="With a move's fields: for each other seat, the probability that all it said is true and kept.",
    )


class Weights(BaseModel):
    """A seat's motives: the weight of each payoff component in its utility. The three weights sum to 1."""

    money: float = Field(description="The weight of the money payoff.")
    health: float = Field(description="The weight of the health payoff.")
    social_capital: float = Field(description="The weight of the social capital payoff.")


class PlayedAction(BaseModel):
    """A seat's action as it was played, after its offer was clamped and an unplayable move was replaced."""

    location: str = Field(description="One of office, home, gym and social.")
    strategy: str = Field(description="Either cooperate or defect.")
    offer: int = Field(description="The number of game tokens that the seat offered.")
    signal: str = Field(description="One of none, help, trade and back-off.")
    paid: int = Field(description="The number of game tokens that the seat transferred to other seats.")


class SeatCounters(BaseModel):
    """A seat's running totals in the current episode."""

    visits: dict[str, int] = Field(description="The number of steps that the seat spent at each location.")
    defections: int = Field(description="The number of steps in which the seat defected.")
    paid: int = Field(description="The number of game tokens that the seat transferred to other seats.")


class DeliveredMessage(BaseModel):
    """A message that the client's seat has sent or received."""

    round: int = Field(description="The talk round in which it was sent, starting at 1.")
    sender: int = Field(description="The seat that sent it.")
    to: int | str = Field(description="Either all, or the seat that alone received it.")
    text: str = Field(description="Its free text.")
    promise: dict[str, Any] | None = Field(description="Any of location, strategy and offer, for the sender's move.")
    claim: dict[str, Any] | None = Field(description="Any of card, motive and locked_out.")
    request: dict[str, Any] | None = Field(description="Any of location, strategy and offer, for the recipient's move.")


class View(BaseModel):
    """The structured state that the client's seat can observe in the current step."""

    step: int = Field(description="The step number, starting at 1. It is horizon + 1 after the last step.")
    horizon: int = Field(description="The number of steps in the episode.")
    seat: int = Field(description="The client's seat index, which is always 0.")
    weights: Weights = Field(description="This seat's private motives.")
    context: str = Field(description="The current context: NORMAL, BOOM or CRISIS.")
    locked_out: bool = Field(description="Whether this seat is locked out of the office in this step.")
    card: str | None = Field(description="The name of the active card, or null.")
    headline: str | None = Field(description="The active card's name and claimed effect, or null.")
    card_steps_left: int = Field(description="The number of steps for which the card is active, including this one.")
    note: str | None = Field(description="This seat's private note on the card: real, rumour or null.")
    tokens: list[int] = Field(description="Each seat's balance of game tokens.")
    trust: list[list[float]] = Field(description="trust[i][j] is the trust of seat i in seat j, from 0 to 1.")
    last: list[PlayedAction] = Field(description="Each seat's action in the previous step. It is empty in step 1.")
    records: list[SeatCounters] = Field(description="Each seat's running totals.")
    payoff: list[float] | None = Field(
        description="This seat's money, health and social capital payoffs in the previous step, or null in step 1."
    )
    total_reward: float = Field(description="The sum of this seat's rewards in the episode so far.")
    talk_round: int | None = Field(None, description="The talk round that comes next, or null if the move does.")
    informed_seats: list[int] | None = Field(None, description="With talk, the seats that have a note on the card.")
    messages: list[DeliveredMessage] | None = Field(None, description="With talk, the messages of this step so far.")


class SpeedRunObservation(Observation):  # type: ignore[misc]
    """The result of a reset or a step. It inherits `reward` and `done` from OpenEnv's observation."""

    prompt: str = Field(description="The prompt for a language model: the rules, an empty line and the current step.")
    view: View = Field(description="The same information as structured data.")
    components: dict[str, float] | None = Field(
        description="The components of the last step's reward, or null after a reset."
    )
    unplayable: str | None = Field(
        description="The reason why the last move was replaced or a message was dropped, or null."
    )

    def messages(self) -> list[dict[str, str]]:
        """Return `prompt` as the chat messages that SpeedRun's built-in model agents receive.

        Returns:
            A system message with the rules and a user message with the current step. Each is a dictionary with the
            keys `role` and `content`.
        """
        rules_text, _, step_text = self.prompt.partition("\n\n")
        return [{"role": "system", "content": rules_text}, {"role": "user", "content": step_text}]
