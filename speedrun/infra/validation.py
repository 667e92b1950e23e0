"""Validates arguments, matches names, suggests spellings and reports missing extras."""

import difflib
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

from speedrun.errors import SpeedRunError

_PYTHON_3_14_EXTRAS = ("ray", "vllm")
_MAX_PRINTED_LIMIT = 10**12
_REMOVE_SEPARATORS = str.maketrans("", "", "_- ")


def validate_integer(name: str, value: Any, minimum: int, maximum: float) -> None:
    """Check that `value` is a Python or NumPy integer from `minimum` to `maximum` inclusive. A bool is rejected.

    Raises:
        SpeedRunError: `value` has another type or is out of range. The message calls it `name`.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value <= maximum:
        limits = f"from {minimum} to {maximum:,}" if maximum <= _MAX_PRINTED_LIMIT else f"of {minimum} or more"
        raise SpeedRunError(f"{name} must be an integer {limits}, not {value!r}")


def validate_seconds(name: str, value: float) -> None:
    """Check that the duration `value` is positive.

    Raises:
        SpeedRunError: `value` is zero, negative or NaN. The message calls it `name`.
    """
    if not value > 0:
        raise SpeedRunError(f"{name} must be a number of seconds above 0, not {value!r}")


def has_lone_surrogate(text: str) -> bool:
    """Return whether UTF-8, and so the log or a response, cannot encode `text`."""
    return text.encode(errors="replace").decode() != text


def find_name(input_name: str, known_names: Iterable[str]) -> str | None:
    """Return the first of `known_names` that equals `input_name` apart from letter case, `_`, `-` and spaces."""
    normalized_name = input_name.lower().translate(_REMOVE_SEPARATORS)
    return next((name for name in known_names if name.lower().translate(_REMOVE_SEPARATORS) == normalized_name), None)


def format_suggestion(input_name: str, known_names: Iterable[str]) -> str:
    """Return the end of an error message about an unknown name: the closest known name, or else all of them."""
    names_by_lowercase = {name.lower(): name for name in known_names}
    close_matches = difflib.get_close_matches(input_name.lower(), names_by_lowercase, n=1)
    if close_matches:
        return f"did you mean {names_by_lowercase[close_matches[0]]!r}?"
    return f"choose from {', '.join(names_by_lowercase.values())}"


def require_extra(extra: str, purpose: str, *module_names: str) -> None:
    """Check that the modules of an optional extra are installed, without importing them.

    Args:
        extra: The name of the extra in `pyproject.toml`.
        purpose: The feature that needs it, as the subject of the error message.
        *module_names: The top-level modules to look for.

    Raises:
        SpeedRunError: A module is missing. The message has the installation command.
    """
    for module_name in module_names:
        if importlib.util.find_spec(module_name) is None:
            advice = f"run pip install '.[{extra}]' in SpeedRun's directory"
            if extra in _PYTHON_3_14_EXTRAS and sys.version_info >= (3, 15):
                advice += f", under Python 3.14 ({module_name} has no build for later versions)"
            raise SpeedRunError(f"{purpose} needs the '{extra}' extra ({module_name} is missing): {advice}")
