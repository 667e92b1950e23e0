"""Writes `release-b259f8d.tar.xz`, which holds a tiny model and what the code of that release trained from it.

Usage: `python -m tests.trainers.pipeline.release_runs CHECKOUT`, where CHECKOUT holds the commit b259f8d.

The archive has a run that was killed in SFT, a run that was killed in GRPO, and a finished adapter with an opponent
head, together with the log of one episode that the adapter played.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from actors import simulate
from actors.backends.config import PromptRenderer
from replay import training_rows
from tests.support.models import save_action_model
from tests.support.processes import SPEEDRUN_COMMAND, wait_until

ARCHIVE_PATH = Path(__file__).with_name("release-b259f8d.tar.xz")
SFT_STEP_COUNT = 16
GRPO_STEP_COUNT = 6
# Runs and adapters store absolute paths, which `extract_archive` replaces.
_ORIGINAL_DIRECTORY = Path("/tmp/speedrun-release")
_OVERRIDES = [
    f"model={_ORIGINAL_DIRECTORY}/model",
    "scenario.steps=3",
    "lora.rank=2",
    "lora.alpha=4",
    f"data.examples={2 * SFT_STEP_COUNT}",
    "data.pools=easy",
    "sft.batch=2",
    "sft.checkpoint_every=6",
    f"grpo.stages=[{{pool='easy', steps={GRPO_STEP_COUNT}}}]",
    "grpo.prompts=2",
    "grpo.generations=4",
    "grpo.candidates=2",
    "grpo.round_steps=2",
    "grpo.checkpoint_every=3",
    "actors.opening_steps=1",
    "validation.states=0",
    "eval.episodes=0",
]


def extract_archive(directory):
    """Extract the archive, and move the paths in its recipes and adapters to `directory`."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory)
    for name in ("recipe.toml", "adapter_config.json"):
        for path in directory.rglob(name):
            path.write_text(path.read_text().replace(str(_ORIGINAL_DIRECTORY), str(directory)))


def _save_base_model():
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        simulate("random", scenario={"steps": 3}, episodes=30, seed=1, log=log_path)
        prompts = [row["prompt"] for row in training_rows(log_path, prompt=PromptRenderer("brief"))]
    save_action_model(_ORIGINAL_DIRECTORY / "model", prompts)


def _remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _write_archive(checkout):
    def start_release(*arguments):
        environment = os.environ | {"PYTHONPATH": checkout}
        command = [*SPEEDRUN_COMMAND, *arguments]
        return subprocess.Popen(
            command, cwd=_ORIGINAL_DIRECTORY, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def train_until_checkpoint(phase, *overrides):
        run_path = _ORIGINAL_DIRECTORY / f"killed-in-{phase}"
        options = [option for override in (*_OVERRIDES, *overrides) for option in ("--set", override)]
        process = start_release("train", "cpu", "--out", run_path, *options)
        wait_until(lambda: any(run_path.glob(f"checkpoints/{phase}/*/complete")) or process.poll() is not None, 1800)
        process.kill()
        output, _ = process.communicate()  # This waits for the subprocesses too.
        assert process.returncode < 0, output.decode()

    def run_release(*arguments):
        process = start_release(*arguments)
        output, _ = process.communicate()
        assert process.returncode == 0, output.decode()

    _ORIGINAL_DIRECTORY.mkdir()
    _save_base_model()
    train_until_checkpoint("grpo")
    train_until_checkpoint("sft", "head.enabled=true", "grpo.stages=[{pool='easy', steps=1}]", "actors.agent=hermit")
    finished_path = shutil.copytree(_ORIGINAL_DIRECTORY / "killed-in-sft", _ORIGINAL_DIRECTORY / "finished")
    run_release("train", finished_path / "recipe.toml")
    (finished_path / "adapter").rename(_ORIGINAL_DIRECTORY / "adapter")
    shutil.rmtree(finished_path)
    run_release("run", "--agent", "hf:adapter", "--episodes", "1", "--seed", "1", "--log", "played.db")
    with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
        archive.add(_ORIGINAL_DIRECTORY, ".", filter=_remove_owner)
    shutil.rmtree(_ORIGINAL_DIRECTORY)


if __name__ == "__main__":
    _write_archive(os.path.abspath(sys.argv[1]))
