from pathlib import Path

import pytest

from speedrun.errors import AgentError, ScenarioError
from speedrun.infra.user_files import (
    add_user_file,
    find_user_file,
    list_sibling_modules,
    resolve_user_path,
    split_file_reference,
)
from tests.support.user_code import write_file


@pytest.mark.parametrize(
    ("reference", "expected_parts"),
    [
        ("a/agent.py:Agent.act", ("a/agent.py", "Agent.act")),
        ("a:b/AGENT.PY:act", ("a:b/AGENT.PY", "act")),
        ("package.module:act", None),
        ("agent.py", None),
    ],
)
def test_only_a_file_reference_is_split(reference, expected_parts):
    assert split_file_reference(reference) == expected_parts


def test_user_path_is_resolved_against_the_base_directory_or_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert resolve_user_path("../agent.py", Path("a/b")) == tmp_path / "a/agent.py"
    assert resolve_user_path("~/agent.py", Path("a/b")) == tmp_path / "home/agent.py"


def test_find_user_file_returns_an_absolute_path_and_rejects_a_missing_file(tmp_path):
    write_file("agent.py", "")
    assert find_user_file("agent.py") == tmp_path / "agent.py"
    with pytest.raises(AgentError, match=r"no file missing\.py"):
        find_user_file("missing.py")


def test_sibling_modules_are_the_python_files_of_one_directory(tmp_path):
    for name in ("agent.py", "helper.PY", "notes.txt", "directory.py/nested.py"):
        write_file(name, "")
    assert sorted(list_sibling_modules(tmp_path / "agent.py")) == [tmp_path / "agent.py", tmp_path / "helper.PY"]


def test_add_user_file_accepts_one_file_twice_and_rejects_another_with_its_name(tmp_path):
    write_file("v1/agent.py", "")
    write_file("v2/agent.py", "")
    paths_by_name = {}
    for _ in range(2):
        assert add_user_file(paths_by_name, tmp_path / "v1/agent.py", ScenarioError) == "agent.py"
    with pytest.raises(ScenarioError, match="have the same file name"):
        add_user_file(paths_by_name, tmp_path / "v2/agent.py", ScenarioError)
    with pytest.raises(ScenarioError, match="no file"):
        add_user_file(paths_by_name, tmp_path / "missing.py", ScenarioError)
    assert paths_by_name == {"agent.py": tmp_path / "v1/agent.py"}
