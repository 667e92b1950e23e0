"""Defines the obsolete `[memory]` table of a recipe."""

from msgspec import Struct

from trainers.config.field_types import Fraction


class Memory(Struct, frozen=True):
    """The `[memory]` table, which is accepted and ignored, so that older recipes and run directories still load.

    `trainers.resources.memory_budget` divides the memory of the device.

    Attributes:
        trainer: Ignored.
        sampler: Ignored.
        actors: Ignored.
    """

    trainer: Fraction = 0.4
    sampler: Fraction = 0.28
    actors: Fraction = 0.25
