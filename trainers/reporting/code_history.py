"""Records the versions of the user's prompt function, custom opponents and reward terms that a run has used."""

import msgspec
from msgspec import Struct

from replay.log.events import format_current_time
from speedrun.agents.custom_opponents import is_code_opponent
from speedrun.config.scenario_loader import load_scenario
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_bytes_atomically
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.user_code.fingerprints import Fingerprint, list_changed_files, merge_fingerprints
from trainers.config.recipe import Recipe
from trainers.run_directory import RunDirectory


class CodeVersion(Struct, frozen=True):
    """One entry of a run's `code.json`.

    Attributes:
        since: The time at which the run first used this version.
        fingerprint: The hashes of the version's source files.
    """

    since: str
    fingerprint: Fingerprint


def read_code_history(directory: RunDirectory) -> list[CodeVersion]:
    """Return the recorded versions, oldest first. A run without user code has none."""
    path = directory.code_history_path
    return msgspec.json.decode(path.read_bytes(), type=list[CodeVersion]) if path.exists() else []


def list_code_changes(directory: RunDirectory) -> list[Fingerprint]:
    """Return the fingerprints of the versions after the first.

    They are hashed into the names of the evaluation and tournament logs, so that edited code is evaluated again.
    """
    return [version.fingerprint for version in read_code_history(directory)[1:]]


def record_code_version(recipe: Recipe, directory: RunDirectory, *, allow_code_change: bool = False) -> None:
    """Load the user's code, and append its fingerprint to the run's history unless it is unchanged.

    Raises:
        SpeedRunError: The run has results of a different version, and `allow_code_change` is false.
    """
    history = read_code_history(directory) if directory.has_results() else []
    fingerprint = _compute_fingerprint(recipe)
    if history:
        changed_files = list_changed_files(history[-1].fingerprint, fingerprint)
        if not changed_files:
            return
        if not allow_code_change:
            raise SpeedRunError(
                f"{directory.path} holds results of code that has since changed in {', '.join(changed_files)}. "
                "Train in another directory with --out, or keep those results with --allow-code-change."
            )
    if fingerprint:
        history.append(CodeVersion(format_current_time(), fingerprint))
        write_bytes_atomically(directory.code_history_path, msgspec.json.format(msgspec.json.encode(history)))


def _compute_fingerprint(recipe: Recipe) -> Fingerprint:
    pools = load_scenario(recipe.scenario).pools.values()
    references = [opponent for pool in pools for opponent in pool.custom_opponents if is_code_opponent(opponent)]
    references += recipe.grpo.terms
    if ":" in recipe.prompt:
        references.append(recipe.prompt)
    return merge_fingerprints(UserCode(reference).fingerprint for reference in dict.fromkeys(references))
