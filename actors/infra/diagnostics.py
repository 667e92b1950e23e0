"""Provides `diagnostics`, the structlog logger of this package.

Its events go to the standard logger `speedrun`, so a host program's own structlog configuration is not modified.
"""

import contextlib
import logging
import sys
from typing import override

import structlog
from structlog.typing import EventDict

from speedrun.infra.terminal import escape_control_characters

_LOGGER_NAME = "speedrun"


def _format_event(logger: object, level_name: str, fields: EventDict) -> str:
    message = fields.pop("event")
    assignments = [f"{name}={value!r}" for name, value in fields.items()]
    return escape_control_characters(" ".join([message, *assignments]))


diagnostics = structlog.wrap_logger(
    logging.getLogger(_LOGGER_NAME), [structlog.stdlib.filter_by_level, _format_event], structlog.stdlib.BoundLogger
)


class _CurrentStderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it to print other lines above itself."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed standard error must not end a run.
            print(self.format(record), file=sys.stderr, flush=True)


def configure_diagnostics(level: int) -> None:
    """Print diagnostics of the `logging` level `level` or higher to standard error. Only commands call this."""
    handler = _CurrentStderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger(_LOGGER_NAME)
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level)
