"""Determines what an evaluation or a tournament plays: from the options if it is new, or from the log if resumed."""

import functools
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from actors.config import DEFAULT_LINEUPS, DEFAULT_STUDY_EPISODES, DEFAULT_STUDY_SPLIT, AgentSource, StudyConfig
from actors.evaluation.entrants import is_built_in, name_entrants, resolve_resumed_entrants
from actors.evaluation.matchups import Matchup, list_matchups
from actors.runtime.resume_selection import select_study_run
from actors.runtime.run_plan import (
    resolve_scenario,
    resolve_seed,
    validate_custom_opponents_named,
    validate_resume_options,
)
from replay.log.events import PRIVATE_MESSAGES_ABLATION, Study, StudyKind
from replay.log.reader import LogReader, Run
from speedrun.config.scenario import Scenario, Withheld
from speedrun.config.scenario_loader import DEFAULT_POOL, resolve_pool_name
from speedrun.constants import Split
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import find_name, format_suggestion, validate_integer

_ABLATIONS = (*Withheld.__struct_fields__, PRIVATE_MESSAGES_ABLATION)
_TALK_ABLATIONS = ("messages", "speech", PRIVATE_MESSAGES_ABLATION)


class StudyPlan(NamedTuple):
    """Everything that is decided before a study's first run starts.

    Attributes:
        study: The description that each run's header stores.
        scenario: The scenario without any ablation.
        split: The split from which the worlds are sampled.
        agents: The normalized agent of each entrant.
        matchups: All matchups, indexed by `Study.cell`.
        logged_runs: The study's runs that are already in the log.
    """

    study: Study
    scenario: Scenario
    split: Split
    agents: list[AgentSource]
    matchups: list[Matchup]
    logged_runs: Sequence[Run] = ()


def plan_new_study(kind: StudyKind, config: StudyConfig) -> StudyPlan:
    """Plan a new evaluation or tournament.

    Raises:
        SpeedRunError: There are too few agents, or an option is invalid for `kind`.
    """
    scenario = resolve_scenario(config)
    for seat in config.seats:
        validate_integer("the seat of a fixed opponent", seat, 1, scenario.seats - 1)
    entrants = name_entrants(config.agents, config.seats)
    if kind == "eval" and len(entrants) == len(config.seats):
        raise SpeedRunError("name an agent to evaluate, as in --agent heuristic")
    if kind == "tournament" and len(entrants) < 2:
        raise SpeedRunError(f"a tournament needs two agents or more, not {len(entrants)}")
    ablations = _resolve_ablations(config, scenario)
    if kind == "tournament" and (config.pools or config.seats or set(ablations) - {PRIVATE_MESSAGES_ABLATION}):
        raise SpeedRunError(
            f"a tournament accepts no pools, no seats and no value of without but {PRIVATE_MESSAGES_ABLATION}, "
            "because its agents fill every seat"
        )
    _validate_persuasion(config, scenario)
    has_pool_seat = kind == "eval" and len(config.seats) < scenario.seats - 1
    if config.seats and config.pools and not has_pool_seat:
        raise SpeedRunError("every other seat has a fixed opponent, so no pool plays; omit --pool")
    default_pools = list(scenario.pools) if has_pool_seat else [DEFAULT_POOL]
    study = Study(
        id=secrets.token_hex(8),
        kind=kind,
        seed=resolve_seed(config),
        entrants=list(entrants),
        built_in=[agent if is_built_in(agent) else None for agent in entrants.values()],
        pools=_resolve_pools(config, scenario) or default_pools,
        without=ablations,
        episodes=int(config.episodes or DEFAULT_STUDY_EPISODES[kind]),
        opponent_seats=sorted(map(int, config.seats)),
        cells=1,  # This is replaced below, because the matchups depend on the other fields.
    )
    matchups = list_matchups(study, scenario.seats, config.lineups or DEFAULT_LINEUPS)
    study = replace(study, cells=len(matchups))
    return StudyPlan(study, scenario, config.split or DEFAULT_STUDY_SPLIT, list(entrants.values()), matchups)


def plan_resumed_study(kind: StudyKind, config: StudyConfig, log: LogReader) -> StudyPlan:
    """Plan the rest of the log's unfinished study. `log` must stay open while the plan's runs are read.

    Raises:
        SpeedRunError: The log has no study of `kind` that `config` can resume.
    """
    runs = log.read_runs()
    plan_from_run = functools.partial(_plan_logged_study, kind, config, runs)
    return plan_from_run(select_study_run(kind, config, runs, plan_from_run))


def filter_study_runs(study: Study, runs: Sequence[Run]) -> list[Run]:
    """Return those of `runs` that belong to `study`."""
    return [run for run in runs if run.header.study and run.header.study.id == study.id]


def _plan_logged_study(kind: StudyKind, config: StudyConfig, runs: Sequence[Run], run: Run) -> StudyPlan:
    """Plan the study that `run` belongs to. Raise SpeedRunError if `config` cannot resume it."""
    study = run.header.study
    if study is None or study.kind != kind:
        raise SpeedRunError(f"run {run.index} of {config.log} was not played by speedrun {kind}")
    logged_runs = filter_study_runs(study, runs)
    first_run = logged_runs[0]  # The first matchup has no ablation, so its scenario is the study's.
    scenario = first_run.header.scenario
    entrants = resolve_resumed_entrants(study, name_entrants(config.agents, config.seats))
    _validate_persuasion(config, scenario)
    matchups = list_matchups(study, scenario.seats, config.lineups or study.cells // (1 + len(study.without)))
    validate_resume_options(
        config,
        first_run,
        study.seed,
        study.episodes,
        pool=(_resolve_pools(config, scenario) or None, study.pools),
        without=(_resolve_ablations(config, scenario) or None, study.without),
        lineups=(len(matchups), study.cells),
    )
    validate_custom_opponents_named(config, scenario, study.pools)
    return StudyPlan(study, scenario, first_run.header.split, list(entrants.values()), matchups, logged_runs)


def _validate_persuasion(config: StudyConfig, scenario: Scenario) -> None:
    if config.persuasion and not scenario.talk:
        raise SpeedRunError(f"persuasion is {config.persuasion}, which needs a scenario with talk, such as negotiation")


def _split_names(names: Sequence[str] | str) -> list[str]:
    """Flatten one or several comma-separated strings into a list of names."""
    texts = [names] if isinstance(names, str) else names
    return [name.strip() for text in texts for name in text.split(",")]


def _resolve_pools(config: StudyConfig, scenario: Scenario) -> list[str]:
    """Return the requested pools in the scenario's order."""
    requested_pools = {resolve_pool_name(name, scenario) for name in _split_names(config.pools)}
    return [pool for pool in scenario.pools if pool in requested_pools]


def _resolve_ablations(config: StudyConfig, scenario: Scenario) -> list[str]:
    """Return the requested ablations in the order of `_ABLATIONS`."""
    requested_ablations = set()
    for name in _split_names(config.without):
        ablation = find_name(name, _ABLATIONS)
        if ablation is None:
            raise SpeedRunError(f"unknown value {name!r} for without; {format_suggestion(name, _ABLATIONS)}")
        if ablation in _TALK_ABLATIONS and not scenario.talk:
            raise SpeedRunError(f"without is {name!r}, which needs a scenario with talk, such as negotiation")
        if ablation == PRIVATE_MESSAGES_ABLATION and scenario.talk and not scenario.talk.private:
            raise SpeedRunError(f"without is {name!r}, but talk.private is already false in the scenario")
        requested_ablations.add(ablation)
    return [ablation for ablation in _ABLATIONS if ablation in requested_ablations]
