"""An agent's `os.chdir` affects no other agent and no log path."""

import os
from pathlib import Path

import pytest

from actors import evaluate, simulate
from tests.support.user_code import SHORT_RUN_OPTIONS, read_locations, write_agent, write_file


def test_agents_that_change_directory_in_a_step_read_their_own_files(log_path):
    for directory, location in (("v1", "gym"), ("v2", "home"), (".", "social")):
        write_file(f"{directory}/location.txt", location)
        change = "" if directory == "." else "observation.step == 1 and os.chdir(os.path.dirname(__file__))"
        write_file(
            f"{directory}/agent.py",
            f"""
            import os, pathlib, time
            def act(observation):
                {change}
                time.sleep(0.002)
                return dict(location=pathlib.Path("location.txt").read_text(), strategy="cooperate")
            """,
        )
    simulate(seats={0: "v1/agent.py:act", 1: "v2/agent.py:act", 2: "agent.py:act"}, log=log_path, **SHORT_RUN_OPTIONS)
    assert [read_locations(log_path, seat=seat) for seat in range(3)] == [{"gym"}, {"home"}, {"social"}]


@pytest.mark.parametrize("transport", ["inproc", "ipc"])
def test_directory_change_on_import_does_not_redirect_other_agents_or_the_log(tmp_path, transport):
    for directory, location in (("v1", "gym"), ("v2", "home")):
        write_file(f"{directory}/location.txt", location)
        write_file(
            f"{directory}/agent.py",
            """
            import os, pathlib
            os.chdir(os.path.dirname(__file__))
            def act(_): return {"location": pathlib.Path("location.txt").read_text(), "strategy": "cooperate"}
            """,
        )
        simulate(log=f"{directory}/run.db", **SHORT_RUN_OPTIONS)
    other_logs = [Path(f"{directory}/run.db").read_bytes() for directory in ("v1", "v2")]
    simulate(seats={0: "v1/agent.py:act", 1: "v2/agent.py:act"}, transport=transport, log="run.db", **SHORT_RUN_OPTIONS)
    assert os.getcwd() == str(tmp_path)
    assert [Path(f"{directory}/run.db").read_bytes() for directory in ("v1", "v2")] == other_logs
    assert [read_locations(Path("run.db"), seat=seat) for seat in (0, 1)] == [{"gym"}, {"home"}]


def test_evaluation_completes_when_an_agent_changes_directory_in_every_step(tmp_path):
    write_file("changes_directory.py", "import os\ndef act(_):\n os.chdir('/')\n return 'x'")
    assessment = evaluate(
        ["changes_directory.py:act", write_agent("v1", "gym")],
        pools="easy",
        regret=0,
        log="eval.db",
        **SHORT_RUN_OPTIONS,
    )
    assert assessment.complete
    assert os.getcwd() == str(tmp_path)


def test_custom_opponent_is_called_in_the_directory_that_it_changed_to(log_path):
    write_file("v1/location.txt", "gym")
    write_file(
        "v1/opponent.py",
        """
        import os, pathlib
        os.chdir(os.path.dirname(__file__))
        def act(_): return {"location": pathlib.Path("location.txt").read_text(), "strategy": "cooperate"}
        """,
    )
    simulate(scenario={"steps": 2, "pools": {"wild": {"opponents": ["v1/opponent.py:act"]}}}, episodes=2, log=log_path)
    assert read_locations(log_path, seat=1) == read_locations(log_path, seat=2) == {"gym"}
