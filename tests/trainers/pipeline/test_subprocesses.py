import importlib
import os

import pytest

from actors.infra.child_process import start_child_process
from trainers.grpo.prompt_source import ACTOR_WORKER_MODULE
from trainers.jobs.launcher import ENTRYPOINT_MODULE
from trainers.pipeline.worker_group import TRAINING_WORKER_MODULE


@pytest.mark.parametrize("module_name", [ACTOR_WORKER_MODULE, ENTRYPOINT_MODULE, TRAINING_WORKER_MODULE])
def test_module_that_is_started_by_name_is_importable(module_name):
    assert importlib.import_module(module_name).__name__ == module_name


def test_training_subprocess_disables_telemetry_by_default():
    telemetry_variables = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    environment = {name: value for name, value in os.environ.items() if name not in telemetry_variables}
    script = "from huggingface_hub import constants; raise SystemExit(not constants.HF_HUB_DISABLE_TELEMETRY)"
    with start_child_process("probe", ["-c", script], environment) as process:
        process.wait()
