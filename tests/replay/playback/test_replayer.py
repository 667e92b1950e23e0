import pytest
from msgspec.structs import replace

from replay import LogError
from replay.log.reader import LogReader
from replay.playback.replayer import Replayer
from tests.support.logs import read_rows


@pytest.fixture
def batch(recorded_log_path):
    """Return the first batch of the log, which has 3 episodes of 20 steps."""
    with LogReader(recorded_log_path) as reader:
        return reader.read_runs()[0].read_batch(0)


def test_iter_steps_yields_each_step_unresolved_and_resolves_it_afterwards(batch):
    replayer = Replayer.from_batch(batch)
    progress = [(step.event.step, replayer.episodes.steps_played) for step in replayer.iter_steps(batch)]
    assert progress == [(index + 1, index) for index in range(20)]
    assert replayer.episodes.total_rewards.tobytes() == batch.end.event.total_rewards


def test_break_leaves_current_step_unresolved(batch):
    replayer = Replayer.from_batch(batch)
    for step in replayer.iter_steps(batch):
        if step.event.step == 5:
            break
    assert replayer.episodes.steps_played == 4
    assert replayer.episodes.state.deal["step"].tolist() == [5, 5, 5]


def test_repeated_resolve_plays_step_once_and_returns_logged_outcomes(batch, recorded_log_path):
    replayer = Replayer.from_batch(batch, batch.get_row_slice(1))
    rewards = []
    for step in replayer.iter_steps(batch, check_end=True):
        step.resolve()
        rewards += step.resolve()["reward"][0].tolist()
        assert replayer.episodes.steps_played == step.event.step
    assert rewards == [row["reward"] for row in read_rows(recorded_log_path, episode=1)]


def test_wrong_total_rewards_raise_only_with_check_end(batch):
    end_event = batch.end.event
    modified_end = batch.end._replace(event=replace(end_event, total_rewards=bytes(len(end_event.total_rewards))))
    batch = batch._replace(end=modified_end)
    assert len(list(Replayer.from_batch(batch).iter_steps(batch))) == 20
    with pytest.raises(LogError, match=r"event 23 .*total rewards"):
        list(Replayer.from_batch(batch).iter_steps(batch, check_end=True))
