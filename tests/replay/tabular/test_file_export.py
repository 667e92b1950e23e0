import pytest
from pyarrow import parquet

from actors import simulate
from replay import LogError, export
from tests.support.logs import execute_unguarded_sql, read_rows


def test_parquet_rows_equal_jsonl_rows_for_runs_with_different_shapes(recorded_log_path, tmp_path):
    simulate(lambda _: "=1+1 \0 é", scenario={"seats": 5, "steps": 3}, episodes=2, log=recorded_log_path)
    output_path = tmp_path / "rows.parquet"
    assert export(recorded_log_path, output_path) == 6 * 60 + 2 * 15
    assert parquet.read_table(output_path).to_pylist() == read_rows(recorded_log_path)


def test_consecutive_small_runs_with_same_seat_count_share_row_group(log_path, tmp_path):
    for seed, seat_count in enumerate([3, 3, 3, 4, 3]):
        simulate(scenario={"seats": seat_count}, episodes=1, seed=seed, log=log_path)
    output_path = tmp_path / "rows.parquet"
    export(log_path, output_path)
    assert parquet.read_table(output_path).to_pylist() == read_rows(log_path)
    assert parquet.read_metadata(output_path).num_row_groups == 3


def test_failed_export_preserves_existing_output_file(recorded_log_path, tmp_path):
    output_path = tmp_path / "rows.jsonl"
    output_path.write_text("previous content")
    execute_unguarded_sql(recorded_log_path, "DELETE FROM events WHERE seq = 30")
    with pytest.raises(LogError, match="event 30 is missing"):
        export(recorded_log_path, output_path)
    assert output_path.read_text() == "previous content"


def test_export_to_path_of_log_is_rejected(tmp_path):
    log_path = tmp_path / "log.jsonl"
    simulate(episodes=1, log=log_path)
    with pytest.raises(LogError, match="the log itself"):
        export(log_path, log_path)
