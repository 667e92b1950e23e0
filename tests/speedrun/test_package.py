"""The exports of `speedrun`, and the modules that it names in strings."""

import inspect
import pkgutil
import sys

import gymnasium

import speedrun
from speedrun.envs.pettingzoo_env import SpeedRunParallelEnv


def test_import_loads_neither_numpy_nor_numba(process_runner):
    script = "import sys, speedrun; speedrun.load_scenario('society'); print({'numpy', 'numba'} & sys.modules.keys())"
    process = process_runner.start(program=[sys.executable, "-c", script]).assert_success()
    assert process.stdout_text.strip() == "set()"


def test_gymnasium_entry_points_resolve_to_environment_classes():
    spec = gymnasium.spec("SpeedRun-v0")
    assert issubclass(pkgutil.resolve_name(spec.entry_point), gymnasium.Env)
    assert issubclass(pkgutil.resolve_name(spec.vector_entry_point), gymnasium.vector.VectorEnv)


def test_parallel_env_has_the_keywords_and_defaults_of_the_environment_class():
    def get_defaults(function):
        return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}

    assert get_defaults(speedrun.parallel_env) == get_defaults(SpeedRunParallelEnv)
