from replay.log.event_builder import (
    build_episodes_ended,
    build_episodes_started,
    build_run_completed,
    build_run_failed,
    build_run_resumed,
    build_run_started,
    build_step_played,
)
from replay.log.events import RunEnded, SeatAssignment
from replay.log.reader import LogReader
from replay.playback.replayer import Replayer
from speedrun.constants import Kind
from tests.support.logs import export_jsonl, write_events


def test_events_built_from_replay_reproduce_logged_run(recorded_log_path, tmp_path):
    with LogReader(recorded_log_path) as reader:
        (run,) = reader.read_runs()
        batches = list(run.iter_finished_batches())
    header = run.header
    fields = {name: getattr(header, name) for name in ("scenario", "pool", "seed", "split", "episodes", "seats")}
    events = [build_run_started(**fields)]
    for batch in batches:
        first_episode = batch.episode_range.start
        replayer = Replayer.from_batch(batch)
        batch_events = [build_episodes_started(first_episode, len(batch.episode_range), batch.start.event.cast)]
        for step in replayer.iter_steps(batch):
            event = step.event
            batch_events.append(
                build_step_played(first_episode, event.step, event.deals, event.answers, step.resolve())
            )
        batch_events.append(build_episodes_ended(first_episode, replayer.episodes.total_rewards))
        assert batch_events == [record.event for record in (batch.start, *batch.steps, batch.end)]
        events += batch_events
    events.append(build_run_completed())

    assert events[0].run_id != header.run_id
    assert (events[0].rules_version, events[0].parser_version) == (header.rules_version, header.parser_version)
    assert export_jsonl(write_events(tmp_path / "rebuilt.db", events)) == export_jsonl(recorded_log_path)


def test_run_resumed_stores_seats_only_if_they_changed():
    logged_seat = SeatAssignment("agent", Kind.UNKNOWN)
    changed_seat = SeatAssignment("agent", Kind.UNKNOWN, changed_code={"code:agent.py": "1"})
    assert build_run_resumed([logged_seat], (logged_seat,)).seats is None
    assert build_run_resumed([changed_seat], [logged_seat]).seats == [changed_seat]


def test_run_failed_stores_escaped_and_truncated_error():
    assert build_run_failed(ValueError("é\ud800")) == RunEnded("failed", r"ValueError('\xe9\ud800')")
    assert len(build_run_failed(ValueError("x" * 2000)).error) == 1000
