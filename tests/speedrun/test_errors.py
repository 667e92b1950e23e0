"""Any exception from a user's code is reported as that agent's error."""

import pytest

from actors import simulate
from replay import verify
from speedrun import SpeedRunError
from tests.support.user_code import isolate_paths, write_file  # noqa: F401

FAILING_AGENTS = {
    "sync": "def act(observation):\n if observation.episode == 3: raise {}\n return 'x'",
    "async": "async def act(observation):\n if observation.episode == 3: raise {}\n return 'x'",
    "subtask": "async def fail(): raise {}\nasync def act(observation):\n"
    " if observation.episode == 3: await asyncio.gather(fail())\n return 'x'",
    "hook": "class act:\n def act(self, _): return 'x'\n async def end_episode(self, observation):\n"
    "  if observation.episode == 2: raise {}",
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("error_name", ["asyncio.CancelledError", "KeyboardInterrupt", "SystemExit", "GeneratorExit"])
@pytest.mark.parametrize(("style", "transport"), [*((style, "inproc") for style in FAILING_AGENTS), ("subtask", "ipc")])
def test_any_exception_of_an_agent_fails_the_run(log_path, error_name, style, transport):
    write_file("failing.py", "import asyncio\n" + FAILING_AGENTS[style].format(error_name))
    with pytest.raises(SpeedRunError, match=f"failing.py:act raised {error_name.removeprefix('asyncio.')}"):
        simulate("failing.py:act", scenario={"steps": 2}, episodes=6, batch=1, transport=transport, log=log_path)
    (run,) = verify(log_path).runs
    assert (run.status, run.episodes) == ("failed", 3)


@pytest.mark.parametrize("source", ["raise KeyboardInterrupt", "import asyncio\nraise asyncio.CancelledError"])
def test_exception_on_import_fails_the_run(log_path, source):
    write_file("failing.py", source)
    with pytest.raises(SpeedRunError, match="raised"):
        simulate("failing.py:act", log=log_path)
