"""Tests the argument and result conventions that the exported functions of `replay` share."""

import copy
import pickle

import msgspec
import numpy as np
import pytest

from replay import assess, export, read_episode, verify, write_report


def test_numpy_integer_arguments_give_same_results_as_python_integers(recorded_log_path, tmp_path):
    episode = read_episode(recorded_log_path, np.int64(4), np.uint8(0))
    assert msgspec.json.encode(episode) == msgspec.json.encode(read_episode(recorded_log_path, 4))
    assessment = write_report(
        recorded_log_path,
        tmp_path / "report.html",
        episodes=np.arange(2),
        sample=np.uint8(1),
        regret=np.uint8(3),
        replay_limit=np.int8(2),
    )
    assert assessment == assess(recorded_log_path, regret=3, replay_limit=2)


def test_results_are_equal_after_deepcopy_and_pickle(recorded_log_path):
    verification = verify(recorded_log_path)
    results = [
        assess(recorded_log_path, regret=2),
        verification,
        verification.runs[0],
        read_episode(recorded_log_path, 0),
    ]
    assert copy.deepcopy(results) == results
    assert pickle.loads(pickle.dumps(results)) == results


@pytest.mark.parametrize(
    ("write", "file_name", "options"), [(export, "out.jsonl", {}), (write_report, "out.html", {"regret": 0})]
)
def test_output_path_is_resolved_before_progress_callback_changes_directory(
    recorded_log_path, tmp_path, monkeypatch, write, file_name, options
):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    monkeypatch.chdir(tmp_path)
    write(recorded_log_path.name, file_name, progress=lambda *_: monkeypatch.chdir(other_directory), **options)
    assert (tmp_path / file_name).exists()
    assert not (other_directory / file_name).exists()
