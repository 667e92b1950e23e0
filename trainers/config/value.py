"""Defines the `[value]` table of a recipe."""

from typing import Annotated

from msgspec import Meta, Struct

from trainers.config.field_types import Fraction, PositiveInt


class Value(Struct, frozen=True):
    """The `[value]` table, which configures the learned value function.

    Attributes:
        steps: The number of optimizer steps of the fit.
        width: The number of units in each of the network's two hidden layers.
        discount: The discount factor per game step.
        samples: The number of sampled states in which each move is simulated when a decision is valued.
    """

    steps: PositiveInt = 3000
    width: Annotated[int, Meta(ge=1, le=1024)] = 96
    discount: Fraction = 0.95
    samples: Annotated[int, Meta(ge=1, le=512)] = 48
