"""The base class, the value types and the limits that the tables of a scenario share."""

import math
from typing import Annotated

from msgspec import Meta, Struct

MAX_SEATS = 16
MAX_STEPS = 1000
MAX_CARDS = 64
# With 16 seats and 1,000 steps, this limit keeps every balance and running total within a 32-bit column.
MAX_TOKENS = 100_000
TOLERANCE = 1e-9

Probability = Annotated[float, Meta(ge=0, le=1)]
ProbabilityDelta = Annotated[float, Meta(ge=-1, le=1)]
BoundedFloat = Annotated[float, Meta(ge=-1e6, le=1e6)]
Factor = Annotated[float, Meta(ge=0, le=1e6)]
TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
StepCount = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
SeatIndices = tuple[Annotated[int, Meta(ge=0)], ...]
# (money, health, social_capital)
Payoff = tuple[BoundedFloat, BoundedFloat, BoundedFloat]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of a scenario's tables. msgspec converts a `ValueError` into a validation error with the key."""

    def _validate_multiples(self, unit: float, *field_names: str) -> None:
        for name in field_names:
            value = getattr(self, name)
            if not math.isclose(value / unit, round(value / unit), abs_tol=TOLERANCE):
                raise ValueError(f"{name} must be a multiple of {unit:g}, not {value:g}")

    def _validate_order(self, minimum_name: str, maximum_name: str) -> None:
        minimum = getattr(self, minimum_name)
        maximum = getattr(self, maximum_name)
        if minimum > maximum:
            raise ValueError(f"{minimum_name} ({minimum:g}) must not exceed {maximum_name} ({maximum:g})")
