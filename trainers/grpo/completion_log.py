"""Logs GRPO's completions with their rewards, to a file and to the experiment trackers."""

import importlib
import itertools
import textwrap
from pathlib import Path
from typing import Any, Self, override

import msgspec
from msgspec import Struct
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from replay.training.dataset import TrainingRow
from trainers.core.collectives import gather_items

_TRACKER_KEY = "completions"
# The trackers whose module has `Table` and `log`.
_TABLE_TRACKERS = ("wandb", "trackio")
_MAX_TRACKED_GROUPS = 4


class LoggedCompletion(Struct, frozen=True):
    """One completion of a group.

    Attributes:
        kind: "sampled" in a sampled step. An all-action step logs the model's "greedy" choice and the "best" action.
        text: The reply.
        reward: Its reward.
    """

    kind: str
    text: str
    reward: float


class LoggedGroup(Struct, frozen=True):
    """One line of `completions.jsonl`.

    Attributes:
        training_step: The optimizer step, counted from 1.
        run_id: The ID of the logged run that holds the state.
        episode: The episode's index in that run.
        step: The game step, counted from 1.
        seat: The seat.
        pool: The name of the run's pool.
        prompt: The content of the prompt's last message. The earlier messages are usually the same in every state.
        completions: The completions.
        talk_round: The talk round, counted from 1, or 0 for a move.
    """

    training_step: int
    run_id: str
    episode: int
    step: int
    seat: int
    pool: str
    prompt: Any
    completions: list[LoggedCompletion]
    talk_round: int = 0

    @classmethod
    def from_row(cls, training_step: int, row: TrainingRow, completions: list[LoggedCompletion]) -> Self:
        """Return the group of the state `row`."""
        state = row["run_id"], row["episode"], row["step"], row["seat"], row["pool"]
        return cls(training_step, *state, row["prompt"][-1].get("content"), completions, row["talk_round"])


class CompletionLogCallback(TrainerCallback):  # type: ignore[misc]
    """Collects the groups of each step from all processes, and logs them in the main process."""

    def __init__(self, path: Path, trainer: Trainer) -> None:
        """Register this callback with `trainer`, to append to the file `path`."""
        self._path = path
        self._callbacks = trainer.callback_handler.callbacks
        self._pending_groups: list[LoggedGroup] = []
        trainer.add_callback(self)

    def add_group(self, group: LoggedGroup) -> None:
        """Log `group` at the end of the current step."""
        self._pending_groups.append(group)

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not (state.is_world_process_zero and self._path.exists()):
            return

        def precedes_checkpoint(line: bytes) -> bool:
            is_complete = line.endswith(b"\n")
            return is_complete and msgspec.json.decode(line, type=LoggedGroup).training_step <= state.global_step

        # A resumed run repeats the steps after its checkpoint.
        with self._path.open("r+b") as file:
            file.truncate(sum(map(len, itertools.takewhile(precedes_checkpoint, file))))

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        groups = msgspec.convert(gather_items(self._pending_groups), list[LoggedGroup])
        self._pending_groups = []
        if state.is_world_process_zero:
            with self._path.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(groups))
            self._send_to_trackers(groups[:_MAX_TRACKED_GROUPS], args.report_to, state.global_step)

    def _send_to_trackers(self, groups: list[LoggedGroup], tracker_names: list[str], training_step: int) -> None:
        for callback in self._callbacks:
            if isinstance(callback, TensorBoardCallback):
                callback.tb_writer.add_text(_TRACKER_KEY, _format_code_block(groups), training_step)
        for name in set(_TABLE_TRACKERS) & set(tracker_names):
            tracker = importlib.import_module(name)
            rows = [
                [training_step, str(group.prompt), completion.kind, completion.text, completion.reward]
                for group in groups
                for completion in group.completions
            ]
            table = tracker.Table(columns=["step", "prompt", "kind", "completion", "reward"], data=rows)
            tracker.log({_TRACKER_KEY: table})


def _format_code_block(groups: list[LoggedGroup]) -> str:
    """Return `groups` as an indented block. TensorBoard renders Markdown, and shows such a block as plain text."""
    lines = []
    for group in groups:
        lines.append(str(group.prompt))
        lines += [f"{completion.reward:+.3f} {completion.kind}: {completion.text}" for completion in group.completions]
        lines.append("")
    return textwrap.indent("\n".join(lines), "    ")
