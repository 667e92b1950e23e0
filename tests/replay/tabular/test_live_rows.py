import itertools
from operator import itemgetter

from msgspec.structs import replace

from actors import simulate
from replay import follow, verify
from replay.log import file_reader
from replay.log.events import RunEnded, RunResumed
from replay.log.storage import verify_and_decode
from replay.log.writer import LogWriter, RunHandle
from tests.support.logs import read_events, read_rows, write_events
from tests.support.processes import count_finished_episodes, wait_until

SEAT_COUNT = 3
get_export_sort_key = itemgetter("run", "episode", "step", "seat")


def record_run_events(directory, episodes=1, **options):
    """Return the events of a new run with three steps per episode."""
    log_path = directory / f"source-{len(list(directory.glob('source-*.db')))}.db"
    simulate(lambda _: "no action", scenario={"steps": 3}, episodes=episodes, log=log_path, **options)
    return read_events(log_path)


def append_events(writer, handle, events):
    writer.append_interleaved([(handle, map(writer.compress, events))])


def take_rows(rows, row_count_per_seat):
    return list(itertools.islice(rows, row_count_per_seat * SEAT_COUNT))


def test_follow_yields_all_rows_of_run_in_another_process(process_runner, log_path):
    process = process_runner.start("run", "--episodes", 150, "--batch", 1, "--log", log_path)
    rows = follow(log_path)
    first_row = next(rows)
    wait_until(lambda: count_finished_episodes(log_path))  # The first row can precede the end of its episode.
    assert verify(log_path).episodes >= 1
    assert [first_row, *rows] == read_rows(log_path)
    assert count_finished_episodes(log_path) == 150
    process.assert_success()


def test_follow_yields_each_step_before_next_step_is_logged(log_path, tmp_path):
    header, batch_start, *steps, batch_end, run_end = record_run_events(tmp_path, episodes=2)
    rows = follow(log_path, idle_timeout=0.2)
    received_rows = []
    handle = RunHandle()
    with LogWriter(log_path) as writer:
        append_events(writer, handle, [header, batch_start])
        for step in steps:
            append_events(writer, handle, [step])
            received_rows += take_rows(rows, 2)
            assert [row["step"] for row in received_rows[-6:]] == [step.step] * 6
        append_events(writer, handle, [batch_end, run_end])
    assert sorted([*received_rows, *rows], key=get_export_sort_key) == read_rows(log_path)


def test_follow_yields_resumed_run_once_with_numbers_of_export(log_path, tmp_path):
    resumed_events = record_run_events(tmp_path, episodes=2, batch=1)
    other_events = record_run_events(tmp_path)
    resumed_handle = RunHandle()
    with LogWriter(log_path) as writer:
        append_events(writer, resumed_handle, [*resumed_events[:3], RunEnded("interrupted")])
        append_events(writer, RunHandle(), other_events)
        append_events(writer, resumed_handle, [RunResumed("later"), *resumed_events[3:]])
    rows = list(follow(log_path))
    assert [row["run"] for row in rows[::SEAT_COUNT]] == [0, 1, 1, 1, 0, 0, 0, 0, 0]
    assert sorted(rows, key=get_export_sort_key) == read_rows(log_path)


def test_follow_numbers_overlapping_sessions_and_continues_after_latest_run_ends(log_path, tmp_path):
    sessions = [record_run_events(tmp_path) for _ in range(3)]
    for events in sessions:
        seats = [replace(events[0].seats[0], remote=True), *events[0].seats[1:]]
        events[0] = replace(events[0], open_ended=True, seats=seats)
    rows = follow(log_path)
    handles = [RunHandle() for _ in sessions]
    with LogWriter(log_path) as writer:
        append_events(writer, handles[0], sessions[0])
        received_rows = take_rows(rows, 3)
        append_events(writer, handles[1], sessions[1][:3])
        append_events(writer, handles[2], sessions[2])
        received_rows += take_rows(rows, 4)
        append_events(writer, handles[1], sessions[1][3:])
    assert sorted([*received_rows, *rows], key=get_export_sort_key) == read_rows(log_path)


def test_follow_ends_after_last_step_of_killed_run(log_path, tmp_path):
    write_events(log_path, record_run_events(tmp_path)[:4])
    assert [row["step"] for row in follow(log_path, idle_timeout=0.05)] == [1, 1, 1, 2, 2, 2]
    assert len(list(follow(log_path))) == 6


def test_follow_resolves_relative_path_when_called(recorded_log_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = follow(recorded_log_path.name, idle_timeout=0)
    monkeypatch.chdir(tmp_path.parent)
    assert len(list(rows)) == 6 * 20 * SEAT_COUNT


def test_follow_decodes_each_new_event_once(log_path, tmp_path, monkeypatch):
    header, *events = record_run_events(tmp_path)
    run_count = 20
    decoded_seqs = []

    def decode_and_record(row, previous_checksum):
        decoded_seqs.append(row.seq)
        return verify_and_decode(row, previous_checksum)

    rows = follow(log_path)
    with LogWriter(log_path) as writer:
        for index in range(run_count):
            append_events(writer, RunHandle(), [replace(header, run_id=str(index)), *events])
            assert {row["episode"] for row in take_rows(rows, 3)} == {index}
            if index == 0:  # The first iteration also lists the existing runs, which decodes some events again.
                monkeypatch.setattr(file_reader, "verify_and_decode", decode_and_record)
    assert list(rows) == []
    assert len(decoded_seqs) == len(set(decoded_seqs)) > run_count
