import pytest

from speedrun.infra.atomic_write import write_bytes_atomically, write_file_atomically, write_path_atomically


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "output.txt"
    path.write_text("old")
    return path


@pytest.mark.parametrize("write_atomically", [write_file_atomically, write_path_atomically])
def test_destination_changes_only_when_the_block_ends(tmp_path, existing_path, write_atomically):
    with write_atomically(existing_path) as temporary_path:
        temporary_path.write_text("new")
        assert existing_path.read_text() == "old"
    assert existing_path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [existing_path]


def test_failed_file_write_keeps_the_destination_and_removes_temporary_files(tmp_path, existing_path):
    with pytest.raises(KeyboardInterrupt), write_file_atomically(existing_path) as temporary_path:
        temporary_path.write_text("partial")
        temporary_path.with_suffix(".journal").touch()
        raise KeyboardInterrupt
    assert existing_path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [existing_path]


def test_file_write_replaces_the_target_of_a_symbolic_link_and_keeps_the_new_mode(tmp_path, existing_path):
    link_path = tmp_path / "link.txt"
    link_path.symlink_to(existing_path)
    with write_file_atomically(link_path) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_text("new")
    assert link_path.is_symlink()
    assert existing_path.read_text() == "new"
    assert existing_path.stat().st_mode & 0o777 == 0o600


def test_file_write_does_not_replace_a_directory(tmp_path):
    directory = tmp_path / "output.txt"
    directory.mkdir()
    with pytest.raises(IsADirectoryError), write_file_atomically(directory) as temporary_path:
        temporary_path.touch()
    assert list(tmp_path.iterdir()) == [directory]


def test_directory_write_replaces_the_old_directory_and_the_output_of_a_failed_attempt(tmp_path):
    directory = tmp_path / "adapter"
    write_bytes_atomically(directory / "old", b"")
    with pytest.raises(KeyboardInterrupt), write_path_atomically(directory) as temporary_path:
        write_bytes_atomically(temporary_path / "partial", b"")
        raise KeyboardInterrupt
    assert list(directory.iterdir()) == [directory / "old"]

    with write_path_atomically(directory) as temporary_path:
        write_bytes_atomically(temporary_path / "new", b"")
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "new"]
