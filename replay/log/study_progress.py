"""Determines the completion status of the evaluations and tournaments in a log."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from replay.log.events import Study
from replay.log.reader import LogReader, Run

type StudyRuns = tuple[Study, list[Run]]


def group_runs_by_study(runs: Sequence[Run]) -> Iterable[StudyRuns]:
    """Return each study with its runs, in order of first appearance. Runs without a study are omitted."""
    groups_by_id: dict[str, StudyRuns] = {}
    for run in runs:
        if study := run.header.study:
            _, study_runs = groups_by_id.setdefault(study.id, (study, []))
            study_runs.append(run)
    return groups_by_id.values()


def is_study_complete(study_runs: StudyRuns) -> bool:
    """Return whether the runs contain as many finished episodes as the study has planned."""
    study, runs = study_runs
    return sum(run.finished_episode_count for run in runs) >= study.cells * study.episodes


def iter_balanced_runs(runs: Sequence[Run]) -> Iterator[Run]:
    """Yield the runs of each study's complete rounds, after which all matchups have played equally many worlds."""
    for study, study_runs in group_runs_by_study(runs):
        complete_runs = [run for run in study_runs if run.finished_episode_count == run.header.episodes]
        round_count = len(complete_runs) // study.cells
        yield from complete_runs[: round_count * study.cells]


def is_log_complete(log_path: Path) -> bool:
    """Return whether the log exists, its last run is complete and all its studies are complete."""
    if not log_path.exists():
        return False
    with LogReader(log_path) as reader:
        runs = reader.read_runs()
        return bool(runs) and runs[-1].status == "complete" and all(map(is_study_complete, group_runs_by_study(runs)))
