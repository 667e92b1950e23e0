"""Converts NumPy scalars in a user's options to built-in Python types, which msgspec requires."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def convert_numpy_scalars(value: object) -> Any:
    """Convert a NumPy scalar, or those among the values of a mapping at any depth. Return other values unchanged."""
    if isinstance(value, np.floating):
        return float(str(value))  # `item()` would turn float32's 0.7 into 0.699999988079071.
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: convert_numpy_scalars(item) for key, item in value.items()}
    return value
