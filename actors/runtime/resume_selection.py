"""Selects the run or the study of a log that `--resume` continues."""

from collections.abc import Callable, Sequence

from actors.config import ExecutionConfig
from actors.infra.diagnostics import diagnostics
from replay.errors import LogError
from replay.log.events import StudyKind
from replay.log.reader import Run
from replay.log.study_progress import group_runs_by_study, is_study_complete
from speedrun.errors import SpeedRunError

_MAX_LISTED_RUNS = 5

type RunValidator = Callable[[Run], object]


def select_run(config: ExecutionConfig, runs: list[Run], validate: RunValidator) -> Run:
    """Return the standalone run to resume.

    That is the run that `config.run` names, or else the last unfinished run that `validate` accepts. If there is none,
    the result is complete or invalid, so the caller must validate it.

    Args:
        config: The options of the resuming command.
        runs: All runs of the log.
        validate: A function that raises `SpeedRunError` for a run that `config` cannot continue.

    Raises:
        LogError: The log has no runs, or `config.run` names none of them.
        SpeedRunError: Several unfinished runs match, and none of them is the log's last standalone run.
    """
    standalone_runs = [run for run in runs if not (run.header.open_ended or run.header.study or run.header.forked_from)]
    unfinished_runs = [run for run in standalone_runs if run.status != "complete"]
    return _select_candidate(config, runs, standalone_runs, unfinished_runs, validate)


def select_study_run(kind: StudyKind, config: ExecutionConfig, runs: list[Run], validate: RunValidator) -> Run:
    """Return a run of the study of `kind` to resume. The rules and errors are those of `select_run`."""
    last_runs = []
    unfinished_runs = []
    for study, study_runs in group_runs_by_study(runs):
        if study.kind == kind:
            last_run = study_runs[-1]
            last_runs.append(last_run)
            if last_run.status != "complete" or not is_study_complete((study, study_runs)):
                unfinished_runs.append(last_run)
    return _select_candidate(config, runs, last_runs, unfinished_runs, validate)


def _select_candidate(
    config: ExecutionConfig, runs: list[Run], candidates: list[Run], unfinished_runs: list[Run], validate: RunValidator
) -> Run:
    if not runs:
        raise LogError(f"{config.log} contains no run to resume")
    if config.run is not None:
        return _find_requested_run(config, runs)
    if not unfinished_runs:
        return (candidates or runs)[-1]
    matching_runs = [run for run in unfinished_runs if _is_valid(run, validate)]
    if not matching_runs:
        return unfinished_runs[-1]
    if len(matching_runs) > 1:
        if matching_runs[-1] is not candidates[-1]:
            raise SpeedRunError(
                f"{config.log} has {len(matching_runs)} unfinished runs; choose one with --run: "
                f"{_format_runs(matching_runs)}"
            )
        diagnostics.warning("resuming the last run; --run chooses another", unfinished=_format_runs(matching_runs[:-1]))
    return matching_runs[-1]


def _is_valid(run: Run, validate: RunValidator) -> bool:
    try:
        validate(run)
    except SpeedRunError:
        return False
    return True


def _find_requested_run(config: ExecutionConfig, runs: list[Run]) -> Run:
    for run in runs:
        if str(config.run).strip() in (str(run.index), run.header.run_id):
            return run
    raise LogError(f"{config.log} has no run {config.run!r}; pass a run ID or an index from 0 to {len(runs) - 1}")


def _format_runs(runs: Sequence[Run]) -> str:
    descriptions = []
    for run in runs[-_MAX_LISTED_RUNS:]:
        header = run.header
        agent_names = ", ".join(header.study.entrants) if header.study else header.seats[0].agent
        descriptions.append(f"{run.index} ({agent_names}, started {header.started_at})")
    return ", ".join(descriptions)
