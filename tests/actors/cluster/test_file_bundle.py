"""A bundle contains the files that names refer to, and maps each name to its unpacked copy."""

from pathlib import Path

import pytest

from actors import AgentError, ClusterError
from actors.cluster import file_bundle
from actors.cluster.file_bundle import FileBundle


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_agent_file_is_unpacked_with_sibling_modules_only(tmp_path):
    for file_name in ("agent.py", "helper.py", "notes.txt"):
        (tmp_path / file_name).write_text(file_name)
    name = f"{tmp_path}/agent.py:act"
    bundle = FileBundle()
    bundle.add_referenced_files(name)

    local_name = bundle.unpack()[name]
    local_path = Path(local_name.removesuffix(":act"))
    assert local_name != name
    assert local_path.read_text() == "agent.py"
    assert list_file_names(local_path.parent) == ["agent.py", "helper.py"]


def test_model_directory_is_unpacked_without_hidden_files(tmp_path):
    for file_name in ("config.json", ".token"):
        (tmp_path / file_name).touch()
    name = f"hf:{tmp_path}"
    bundle = FileBundle()
    bundle.add_referenced_files(name)
    assert list_file_names(Path(bundle.unpack()[name].removeprefix("hf:"))) == ["config.json"]


@pytest.mark.parametrize("name", ["hermit", "package.module:act", "hf:owner/model", "openai:model.py:latest"])
def test_name_without_local_files_adds_nothing(name):
    bundle = FileBundle()
    bundle.add_referenced_files(name)
    assert bundle.contents_by_path == {}
    assert bundle.paths_by_name == {}


def test_missing_agent_file_raises_agent_error(tmp_path):
    with pytest.raises(AgentError, match=r"missing\.py"):
        FileBundle().add_referenced_files(f"{tmp_path}/missing.py:act")


def test_bundle_over_size_limit_raises_cluster_error(tmp_path, monkeypatch):
    monkeypatch.setattr(file_bundle, "MAX_BUNDLE_BYTES", 10)
    (tmp_path / "agent.py").write_bytes(bytes(11))
    with pytest.raises(ClusterError, match="11 bytes would be sent"):
        FileBundle().add_referenced_files(f"{tmp_path}/agent.py:act")
