import pytest

from speedrun import SpeedRunError
from trainers import train
from trainers.reporting.code_history import read_code_history
from trainers.run_directory import RunDirectory


@pytest.mark.parametrize("edited_file", ["wording.py", "opponent.py"])
def test_edited_code_is_rejected_unless_allow_code_change_is_set(tmp_path, edited_file):
    (tmp_path / "prompt.py").write_text("from wording import TEXT\ndef render(observation): return TEXT")
    (tmp_path / "wording.py").write_text("TEXT = 'Choose.'")
    (tmp_path / "opponent.py").write_text("def act(observation): return 'x'")
    overrides = [
        f"prompt={tmp_path}/prompt.py:render",
        f"scenario.pools.custom.opponents=['{tmp_path}/opponent.py:act']",
    ]
    overrides += ["scenario.steps=2", "data.examples=4", "data.pools=custom", "data.teacher=classic"]
    options = {"out": tmp_path / "run", "overrides": overrides, "phases": ["data"]}
    train("cpu", **options)
    train("cpu", **options)

    with (tmp_path / edited_file).open("a") as file:
        file.write("\nEDITED = True")
    with pytest.raises(SpeedRunError, match=f"changed in {edited_file}.*--allow-code-change"):
        train("cpu", **options)
    train("cpu", **options, allow_code_change=True)
    train("cpu", **options)
    assert len(read_code_history(RunDirectory(tmp_path / "run"))) == 2
