"""Checks that the scripted seats of a log played their policies, which `verify` takes from the log unchecked."""

import numpy as np

from replay.errors import LogError
from replay.log.reader import Batch, Run
from replay.playback.replayer import Replayer
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import Kind
from speedrun.engine.answers import Answer
from speedrun.engine.talk_batch import TalkEpisodeBatch


def verify_scripted_seats(run: Run) -> None:
    """Compare each answer of a seat that is scripted in every episode of its batch with that of its policy.

    Raises:
        LogError: An answer differs.
    """
    for batch in run.iter_finished_batches():
        logged_turns = (answers for step in batch.steps for answers in step.event.turns)
        for logged_answers, expected_answers in zip(logged_turns, _list_scripted_answers(batch), strict=True):
            for seat, expected_answer in expected_answers.items():
                if logged_answers[seat] != expected_answer:
                    raise LogError(
                        f"seat {seat} of run {run.index} of {run.file.path} did not play its scripted policy"
                    )


def _list_scripted_answers(batch: Batch) -> list[dict[int, Answer]]:
    """Return the answers of the scripted seats in each turn, by seat."""
    replayer = Replayer.from_batch(batch)
    episodes = replayer.episodes
    seats = np.flatnonzero((replayer.seat_profiles["kind"] > Kind.UNKNOWN).all(axis=0)).tolist()
    get_view = episodes.get_scripted_view if isinstance(episodes, TalkEpisodeBatch) else episodes.get_view
    turns = []

    def sample_turn() -> None:
        turns.append({seat: sample_answer(batch.run.parameters_array, get_view(seat)) for seat in seats})

    for _ in replayer.iter_steps(batch, before_round=sample_turn):
        sample_turn()
    return turns
