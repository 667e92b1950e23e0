"""Applies users' scorers to the rows of each episode."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from replay.log.agent_names import ShortNames
from replay.log.reader import Run
from replay.tabular.step_table import convert_table_to_rows, iter_batch_tables, select_reply_columns
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import UserCode

# A function from the rows of one episode to a number or None, or its name as `file.py:name` or `module:name`.
type Scorer = str | Callable[[list[Any]], object]
type Scorers = Scorer | Sequence[Scorer] | Mapping[str, Scorer]

_SCORER_NAME = re.compile(r"[\w .-]{1,80}")


def load_scorers(scorers: Scorers) -> dict[str, UserCode]:
    """Load `scorers` by their column names: the keys of a mapping, or else the names of the functions.

    Raises:
        AgentError: A scorer cannot be loaded, is not callable, or has the name of another.
    """
    if isinstance(scorers, Mapping):
        named_scorers = [(str(name), scorer) for name, scorer in scorers.items()]
    else:
        scorer_list = [scorers] if isinstance(scorers, str) or callable(scorers) else scorers
        named_scorers = [(_get_scorer_name(scorer), scorer) for scorer in scorer_list]
    code_by_name = {}
    for name, scorer in named_scorers:
        if not _SCORER_NAME.fullmatch(name):  # The name becomes a column header, which no format escapes.
            raise AgentError(f"a scorer's name must be 1 to 80 letters, digits, spaces, _, . or -, not {name!r}")
        if name in code_by_name:
            raise AgentError(f"two scorers are named {name}; rename one, or pass a dict from names to scorers")
        code_by_name[name] = UserCode(scorer)
        if not callable(code_by_name[name].value):
            raise AgentError(f"the scorer {name} must be a function of an episode's rows")
    return code_by_name


def _get_scorer_name(scorer: Scorer) -> str:
    if isinstance(scorer, str):
        return scorer.rpartition(":")[2]
    return str(getattr(scorer, "__name__", type(scorer).__name__)).strip("<>")


def iter_episode_scores(
    run: Run, seats: Sequence[int], episode_count: int, code_by_name: Mapping[str, UserCode], names: ShortNames
) -> Iterator[tuple[int, int, str, float]]:
    """Yield the episode's index, the seat, the scorer's name and each score that is not None or NaN.

    Args:
        run: The run, of which the first `episode_count` episodes are scored.
        seats: The seats to score. Each call of a scorer has `evaluated` true in the rows of one of them.
        episode_count: The number of episodes, which ends at a batch boundary.
        code_by_name: The result of `load_scorers`.
        names: The short agent names.

    Raises:
        AgentError: A scorer raised an exception, or returned something other than a finite number or None.
    """
    reply_columns = select_reply_columns([run], usage=True)
    batches = itertools.takewhile(lambda batch: batch.episode_range.start < episode_count, run.iter_finished_batches())
    for table in (table for batch in batches for table in iter_batch_tables(batch, names, reply_columns)):
        for episode, row_group in itertools.groupby(convert_table_to_rows(table), itemgetter("episode")):
            rows = list(row_group)
            for seat, (name, code) in itertools.product(seats, code_by_name.items()):
                with wrap_agent_errors(f"scorer {name}"), code.working_directory.enter(), code.activate():
                    score = code.value([row | {"evaluated": row["seat"] == seat} for row in rows])
                if score is not None and (not isinstance(score, numbers.Real | np.bool_) or math.isinf(score)):
                    raise AgentError(f"the scorer {name} must return a finite number or None, not {score!r:.80}")
                if score is not None and not math.isnan(score):
                    yield episode - run.episode_offset, seat, name, float(score)
