"""Gives every training process the prompts that the main process selects, and a log in which to replay them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from accelerate import PartialState

from replay.log.reader import LogReader
from trainers.config.launcher_environment import REPLICA_DIRECTORY_VARIABLE
from trainers.config.recipe import Recipe
from trainers.core.collectives import broadcast_value, gather_items
from trainers.grpo.candidates import PromptCandidate
from trainers.grpo.log_replica import LogReplicator
from trainers.grpo.prompt_source import PromptSampler, SaveAdapter, open_prompt_sampler
from trainers.run_directory import RunDirectory
from trainers.value.network import ValueNetwork
from trainers.value.storage import load_value_function


class SharedPrompts:
    """One process's view of the main process's `PromptSampler`.

    Attributes:
        log_path: The log, or the local replica of it, that contains the state of every candidate returned so far. It
            is the only log that this process may open.
        value_function: The main process's value function, if `grpo.reward` is "value".
    """

    def __init__(
        self,
        sampler: PromptSampler | None,
        log_path: Path,
        replicator: LogReplicator | None,
        value_function: ValueNetwork | None,
    ) -> None:
        self.log_path = log_path
        self.value_function = value_function
        self._sampler = sampler
        self._replicator = replicator

    def get_candidates(self, step: int, save_adapter: SaveAdapter) -> list[PromptCandidate]:
        """Return the result of `PromptSampler.get_candidates`. Every training process must call this method."""
        candidates = self._sampler.get_candidates(step, save_adapter) if self._sampler else []
        if self._replicator:
            self._replicator.synchronize()
        return broadcast_value(candidates, list[PromptCandidate])


@contextlib.contextmanager
def open_shared_prompts(recipe: Recipe, directory: RunDirectory, actor_thread_count: int) -> Iterator[SharedPrompts]:
    """Call `open_prompt_sampler` in the main process, and wait for it. Every training process must enter this."""
    log_path = Path(recipe.log or directory.log_directory)
    replica_name = os.environ.get(REPLICA_DIRECTORY_VARIABLE)
    replica_directory = Path(replica_name) if replica_name else None
    value_function = _share_value_function(recipe, directory)
    with contextlib.ExitStack() as exit_stack:
        sampler = source = replicator = None
        if PartialState().is_main_process:
            sampler = exit_stack.enter_context(
                open_prompt_sampler(recipe, directory, actor_thread_count, value_function)
            )
            source = exit_stack.enter_context(LogReader(log_path))
        if any(gather_items([replica_directory is not None])):
            replicator = LogReplicator(source, replica_directory)
        yield SharedPrompts(sampler, replica_directory or log_path, replicator, value_function)


def _share_value_function(recipe: Recipe, directory: RunDirectory) -> ValueNetwork | None:
    """Return the main process's value function, which is sent because loading it may open the recipe's log."""
    network = load_value_function(recipe, directory) if PartialState().is_main_process else None
    content = broadcast_value(network.to_bytes() if network else b"", bytes)
    return ValueNetwork.from_bytes(content) if content else None
