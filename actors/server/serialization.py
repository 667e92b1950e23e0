"""Serializes an observation to the JSON structure of `schema.SpeedRunObservation`, without building that model.

Building the model would validate values that the engine produced, and take longer than the rest of the step.
"""

import functools

import msgspec
from msgspec import Struct

from speedrun.observations.observation import Observation
from speedrun.observations.seat_view import unpack_played_action, unpack_seat_counters

_MESSAGE_FIELDS = ("round", "sender", "to", "text", "promise", "claim", "request")


class ObservationResponse(Struct):
    """The subset of a Pydantic observation's interface that OpenEnv uses.

    Attributes:
        observation: The fields that `SpeedRunObservation` adds to OpenEnv's observation.
        reward: The last step's reward, or None after a reset.
        done: Whether the episode has ended.
        metadata: Always None.
    """

    observation: dict[str, object]
    reward: float | None
    done: bool
    metadata: None = None

    def model_dump(self, **_: object) -> dict[str, object]:
        """Return `observation`. It already lacks the fields that OpenEnv asks to exclude."""
        return self.observation


@functools.lru_cache(maxsize=4096)
def _serialize_played_action(packed_action: bytes) -> dict[str, object]:
    return unpack_played_action(packed_action)._asdict()


def _serialize_seat_counters(packed_counters: bytes) -> dict[str, object]:
    visits, defections, paid = unpack_seat_counters(packed_counters)
    return {"visits": visits, "defections": defections, "paid": paid}


def serialize_observation(
    observation: Observation,
    reward: float | None = None,
    components: dict[str, float] | None = None,
    unplayable: str | None = None,
) -> ObservationResponse:
    """Build the response to a reset or a step. The last three arguments are None after a reset.

    Args:
        observation: The observation of the client's seat.
        reward: The last step's reward.
        components: The components of that reward, by name.
        unplayable: The reason why the last move was replaced, or None if it was played.
    """
    step = observation.step
    horizon = observation.horizon
    money, health, social_capital = observation.weights
    packed_actions, tokens, packed_counters = zip(*observation.get_packed_public_states(), strict=True)
    view = {
        "step": step,
        "horizon": horizon,
        "seat": observation.seat,
        "weights": {"money": money, "health": health, "social_capital": social_capital},
        "context": observation.context,
        "locked_out": observation.locked_out,
        "card": observation.card,
        "headline": observation.headline,
        "card_steps_left": observation.card_steps_left,
        "note": observation.note,
        "tokens": tokens,
        "trust": observation.trust,
        "last": list(map(_serialize_played_action, packed_actions)) if step > 1 else [],
        "records": list(map(_serialize_seat_counters, packed_counters)),
        "payoff": observation.payoff,
        "total_reward": observation.total_reward,
    }
    if observation.scenario.talk:
        view["talk_round"] = observation.talk_round
        view["informed_seats"] = observation.informed_seats
        view["messages"] = [
            {name: msgspec.to_builtins(getattr(message, name)) for name in _MESSAGE_FIELDS}
            for message in observation.list_recent_messages(0)
        ]
    return ObservationResponse(
        observation={"prompt": observation.prompt(), "view": view, "components": components, "unplayable": unplayable},
        reward=reward,
        done=step > horizon,
    )
