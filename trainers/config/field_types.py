"""Defines the bounded types of a recipe's settings."""

from typing import Annotated

from msgspec import Meta

NonNegativeInt = Annotated[int, Meta(ge=0, le=10**7)]
PositiveInt = Annotated[int, Meta(ge=1, le=10**6)]
SmallPositiveInt = Annotated[int, Meta(ge=1, le=4096)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
PositiveFloat = Annotated[float, Meta(gt=0, le=100)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=100)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Names = Annotated[tuple[str, ...], Meta(max_length=100)]
