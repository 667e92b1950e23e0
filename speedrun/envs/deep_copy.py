"""A mixin that makes every copy of an environment independent of the original."""

import copy
from typing import Self


class DeepCopyMixin:
    """Make `copy.copy` a deep copy.

    A shallow copy would share the episode state, so its steps would advance the original.
    """

    def __copy__(self) -> Self:
        return copy.deepcopy(self)
