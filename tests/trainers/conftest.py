import os
from unittest import mock

import pytest

from actors import simulate
from actors.backends.config import PromptRenderer
from replay import training_rows
from tests.support.fork_server import ADDRESS_VARIABLE, TRAINER_ADDRESS_VARIABLE
from tests.support.models import save_action_model


@pytest.fixture(scope="module", autouse=True)
def use_trainer_fork_server():
    with mock.patch.dict(os.environ, {ADDRESS_VARIABLE: os.environ.get(TRAINER_ADDRESS_VARIABLE, "")}):
        yield


@pytest.fixture(scope="session")
def action_model_path(tmp_path_factory):
    """A tiny model that answers the brief prompt with varied, mostly valid actions."""
    directory = tmp_path_factory.mktemp("action_model")
    simulate("random", scenario={"steps": 3}, episodes=30, seed=1, log=directory / "log.db")
    prompts = [row["prompt"] for row in training_rows(directory / "log.db", prompt=PromptRenderer("brief"))]
    return save_action_model(directory / "model", prompts)
