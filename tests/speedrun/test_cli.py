import pkgutil
import sys

import pytest

from speedrun.cli import COMMANDS
from tests.support.processes import EXAMPLE_AGENTS_PATH

# A None entry in `sys.modules` makes a package appear not to be installed.
COMMAND_WITHOUT_EXTRAS = (
    sys.executable,
    "-c",
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'pyarrow', 'huggingface_hub',"
    "'matplotlib', 'jinja2', 'pandas']));"
    "from speedrun.cli import main; sys.exit(main())",
)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reference_resolves_to_a_function(name):
    function_reference, _ = COMMANDS[name]
    assert callable(pkgutil.resolve_name(function_reference))


def test_help_loads_neither_numba_nor_torch(process_runner):
    process = process_runner.start("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).assert_success()
    assert "verify" in process.stdout_text
    assert "cyclopts" in process.stderr_text
    assert "numba" not in process.stderr_text
    assert "torch" not in process.stderr_text


@pytest.mark.slow
def test_core_commands_run_without_extras_and_others_name_the_missing_extra(process_runner):
    def start_command(*arguments):
        return process_runner.start(*arguments, program=COMMAND_WITHOUT_EXTRAS)

    summary = start_command(
        "run", "--agent", f"{EXAMPLE_AGENTS_PATH}:chatty", "--episodes", 3, "--json"
    ).read_json_output()
    assert start_command("verify", "speedrun.db", "--json").read_json_output()["runs"] == [summary]
    assert start_command("export", "speedrun.db", "--out", "a.jsonl", "--json").read_json_output()["rows"] == 180
    assert len(start_command("show", "speedrun.db", "--episode", 2, "--json").read_json_output()["rows"]) == 60
    assert "'report' extra" in start_command("export", "speedrun.db", "--out", "a.parquet").read_error_line()
    assert "'report' extra" in start_command("report", "speedrun.db").read_error_line()
    assert (
        start_command("eval", "speedrun.db", "--regret", 1, "--json").read_json_output()["results"][0]["episodes"] == 3
    )
    assert "'train' extra" in start_command("train", "cpu").read_error_line()
    assert "'train' extra" in start_command("run", "--agent", "hf:some/model").read_error_line()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run --agent heurstic", "did you mean 'heuristic'"),
        ("run --agent nothing.py:act", "no file nothing.py"),
        ("run --pool herd", "did you mean 'hard'"),
        ("run --episodes 0", "episodes"),
        ("run --episodes many", "--episodes"),
        ("run --seat 3=hermit", "from 0 to 2"),
        ("run --seat hermit", "N=AGENT"),
        ("run --seat 1=remote", "speedrun host"),
        ("run --resume", "no log"),
        ("host --bind udp://x", "not an address"),
        ("join speedrun://x --agent hermit", "the invite is incomplete or malformed"),
        ("eval", "name an agent"),
        ("eval --agent hermit --without hats", "choose from signals, tokens, note"),
        ("eval --agent hermit --json --markdown", "not both"),
        ("eval old.db --agent hermit", "plays nothing"),
        ("tournament --agent hermit", "two agents"),
        ("report", "name a log"),
        ("verify nothing.db", "no log at"),
        ("rnu", "rnu"),
    ],
)
def test_invalid_input_prints_one_error_line_and_creates_no_log(run_cli, tmp_path, command, expected_message):
    result = run_cli(*command.split())
    assert result.status in (1, 2)
    (error_line,) = result.stderr_text.splitlines()
    assert expected_message in error_line
    assert not list(tmp_path.glob("*.db"))


@pytest.mark.parametrize(("extra", "arguments"), [("ray", ["--ray", "auto"]), ("vllm", ["--agent", "vllm:some/model"])])
def test_missing_extra_without_a_build_for_this_python_names_python_3_14(run_cli, monkeypatch, extra, arguments):
    monkeypatch.setitem(sys.modules, extra, None)
    result = run_cli("run", *arguments)
    assert result.status == 1
    assert f"pip install '.[{extra}]'" in result.stderr_text
    assert ("under Python 3.14" in result.stderr_text) == (sys.version_info >= (3, 15))


@pytest.mark.parametrize(("command", "exit_status"), [("run --pool herd", 1), ("rnu", 2)])
def test_invalid_input_exits_the_process_with_one_error_line_and_its_status(process_runner, command, exit_status):
    process = process_runner.start(*command.split()).wait_for_exit()
    assert process.returncode == exit_status
    assert len(process.stderr_text.splitlines()) == 1


@pytest.mark.parametrize("transport", ["inproc", "ipc"])
def test_agent_output_goes_to_stderr_and_does_not_corrupt_the_json(process_runner, transport):
    (process_runner.directory / "noisy.py").write_text(
        "import os\ndef act(_):\n    print('hello'), os.write(1, b'!')\n    return 'pass'"
    )
    process = process_runner.start("run", "--agent", "noisy:act", "--episodes", 1, "--transport", transport, "--json")
    assert process.read_json_output()["seats"][0]["invalid"] == 20
    assert "hello" in process.stderr_text
