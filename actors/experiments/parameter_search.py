"""Searches the scripted kinds and their parameters for an exploiter of a slow agent, by successive halving."""

import contextlib
import itertools
import math
import random
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from actors.experiments.matches import EXPLOITER_POOL, MatchPlayer
from speedrun.config.scenario import Opponents, Scenario
from speedrun.config.scenario_loader import load_scenario
from speedrun.config.toml_loader import TomlTable, merge_tables
from speedrun.errors import ScenarioError

# Held-out kinds are excluded, so that the result may be trained on.
_SILENT_KINDS = ("GreedyMoney", "TitForTat", "Coordinator", "Chameleon")
_SPEAKING_KINDS = ("Betrayer", "Bluffer", "Skeptic", "GreedyMoney")
_HELD_OUT_PARAMETER = re.compile("cartel_|slanderer_")
_MAX_CANDIDATES = 256
# With fewer episodes per candidate in the first round, its ranking would be mostly noise.
_MIN_EPISODES = 2


def search_parameters(
    player: MatchPlayer, scenario: Scenario, agent_name: str, episode_count: int, rng: random.Random
) -> Scenario:
    """Return `scenario` with the best exploiter pool that at most `episode_count` episodes find.

    Each round plays its candidates in the same worlds, and keeps the half with the highest total lead so far. The
    parameters of the scripted kind `agent_name`, if it is one, stay as they are.
    """
    candidate_count = 2
    while candidate_count < _MAX_CANDIDATES and _count_episodes(2 * candidate_count) <= episode_count:
        candidate_count *= 2
    candidates = list(itertools.islice(_iter_candidates(scenario, agent_name, rng), candidate_count))
    round_count = int(math.log2(candidate_count))
    total_leads = dict.fromkeys(range(candidate_count), 0.0)
    for round_index in range(round_count):
        episodes_per_candidate = episode_count // round_count // len(total_leads)
        for index in total_leads:
            match = player.play_search(round_index, episodes_per_candidate, scenario=candidates[index])
            total_leads[index] += float(match.compute_step_leads().sum())
        ranking = sorted(total_leads.items(), key=lambda item: -item[1])
        total_leads = dict(ranking[: len(ranking) // 2])
    return candidates[next(iter(total_leads))]


def _count_episodes(candidate_count: int) -> int:
    return _MIN_EPISODES * candidate_count * int(math.log2(candidate_count))


def _iter_candidates(scenario: Scenario, agent_name: str, rng: random.Random) -> Iterator[Scenario]:
    """Yield each kind with the scenario's parameters, and then random pools with random parameters."""
    kinds = _SPEAKING_KINDS if scenario.talk else _SILENT_KINDS
    values = msgspec.to_builtins(scenario)
    for index in itertools.count():
        is_plain = index < len(kinds)
        opponents = [kinds[index]] if is_plain else sorted(set(rng.choices(kinds, k=2)))
        tables = [] if is_plain else sorted({*map(_get_table_name, opponents)} - {_get_table_name(agent_name)})
        overrides = {
            "opponents": {table: _sample_parameters(table, values["opponents"][table], rng) for table in tables},
            "pools": {EXPLOITER_POOL: {"opponents": opponents, "draw": "shuffled", "held_out": False}},
        }
        with contextlib.suppress(ScenarioError):  # Some parameters constrain one another.
            yield load_scenario(merge_tables(values, overrides))


def _get_table_name(kind: str) -> str:
    """Return the table of `Scenario.opponents` with the parameters of `kind`."""
    if kind in ("Honest", "Gullible", "Skeptic", "Bluffer", "Betrayer", "Cartel", "Slanderer"):
        return "speakers"
    return re.sub("(?<=.)([A-Z])", r"_\1", kind).lower()


def _sample_parameters(table: str, values: TomlTable, rng: random.Random) -> TomlTable:
    """Return a value for each parameter: its current one, or one of its limits."""
    schema: Any = inspect.type_info(type(getattr(Opponents(), table)))
    parameters = {}
    for field in schema.fields:
        if not _HELD_OUT_PARAMETER.match(field.name):
            current_value = values[field.name]
            limits = field.type.ge, field.type.le if field.type.le <= 1 else 2 * current_value or 1
            parameters[field.name] = rng.choice([current_value, current_value, *limits])
    return parameters
