"""Writes agents that import local modules, for the tests of user code isolation."""

import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.logs import read_rows

SHORT_RUN_OPTIONS = {"scenario": {"steps": 2}, "episodes": 2, "seed": 1}


IMPORT_STYLES = {
    "top level": "from policy import LOCATION\ndef act(_): return {'location': LOCATION, 'strategy': 'cooperate'}",
    "in function": "def act(_):\n import policy\n return {'location': policy.LOCATION, 'strategy': 'cooperate'}",
    "async": "import asyncio\nasync def act(_):\n await asyncio.sleep(0)\n from policy import LOCATION\n"
    " return {'location': LOCATION, 'strategy': 'cooperate'}",
    "import_module": "import importlib, time\ndef act(_):\n time.sleep(0.002)\n"
    " return {'location': importlib.import_module('lib.base').LOCATION, 'strategy': 'cooperate'}",
    "thread": "import concurrent.futures, importlib, time\ndef load():\n time.sleep(0.002)\n"
    " return importlib.import_module('policy').LOCATION\ndef act(_):\n"
    " with concurrent.futures.ThreadPoolExecutor() as pool:\n"
    "  return {'location': pool.submit(load).result(), 'strategy': 'cooperate'}",
    "reload": "import importlib, policy\nimportlib.reload(policy)\n"
    "def act(_): return {'location': policy.LOCATION, 'strategy': 'cooperate'}",
    "self-replacing": "import lazy\ndef act(_): return {'location': lazy.LOCATION, 'strategy': 'cooperate'}",
    "computed name": "import importlib\nNAME = 'pol' + 'icy'\n"
    "def act(_): return {'location': importlib.import_module(NAME).LOCATION, 'strategy': 'cooperate'}",
    "inserted into sys.modules": "import os, pathlib, sys, types\nmodule = types.ModuleType('config')\n"
    "module.__file__ = os.path.dirname(__file__) + '/lib/ba' + 'se.py'\nsys.modules['config'] = module\n"
    "exec(pathlib.Path(module.__file__).read_text(), vars(module))\n"
    "def act(_):\n import config\n return {'location': config.LOCATION, 'strategy': 'cooperate'}",
    "path added in function": "import os, sys\ndef act(_):\n sys.path.append(os.path.dirname(__file__) + '/vendor')\n"
    " import extra\n return {'location': extra.LOCATION, 'strategy': 'cooperate'}",
    "package": "from lib.choices import LOCATION\ndef act(_): return {'location': LOCATION, 'strategy': 'cooperate'}",
    "added path": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/vendor')\n"
    "from extra import LOCATION\n"
    "def act(_): return {'location': LOCATION, 'strategy': 'cooperate'}",
}


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def write_agent(directory, location, style="top level"):
    """Write an agent that imports its `location` from a local module in the given style, and return its reference."""
    write_file(f"{directory}/agent.py", IMPORT_STYLES[style])
    write_file(f"{directory}/lib/choices.py", "from .base import LOCATION")
    write_file(
        f"{directory}/lazy.py",
        "import sys, types, policy\nsys.modules[__name__] = types.SimpleNamespace(LOCATION=policy.LOCATION)",
    )
    for name in ("policy.py", "lib/base.py", "vendor/extra.py"):
        write_file(f"{directory}/{name}", f"LOCATION = {location!r}")
    return f"{directory}/agent.py:act"


def read_locations(log_path, **filters):
    return {row["location"] for row in read_rows(log_path, **filters)}


def list_pool_results(assessment):
    return [result for result in assessment.results if result.pool != "overall"]


def list_agent_names(assessment):
    return list(dict.fromkeys(result.agent for result in assessment.results))


@pytest.fixture(autouse=True)
def isolate_paths(tmp_path, monkeypatch):
    """Run each test in its own directory, and undo its changes to `sys.path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
