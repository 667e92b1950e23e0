"""The entry point of the `speedrun` command.

Each package defines its own commands. They are registered by name and imported only when called, so that `--help` is
fast and this package depends on no other.
"""

import gc
import importlib
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import escape_control_characters

# Each command's function and summary, in the order in which `--help` lists them.
COMMANDS = {
    "run": ("actors.cli.run_commands:run", "Simulate episodes and record them in a log."),
    "host": ("actors.cli.run_commands:host", "Host a run that remote agents join over the network."),
    "join": ("actors.cli.run_commands:join", "Connect an agent to a seat in a hosted run."),
    "play": ("actors.cli.run_commands:play", "Play a seat yourself in the terminal."),
    "serve": ("actors.cli.server_commands:serve", "Serve the game to OpenEnv clients."),
    "space": ("actors.cli.server_commands:space", "Write the OpenEnv server as a Hugging Face Space directory."),
    "eval": ("actors.cli.evaluation_commands:evaluate", "Evaluate and compare agents in identical conditions."),
    "tournament": ("actors.cli.evaluation_commands:tournament", "Play agents against one another and rate them."),
    "bench": ("actors.cli.experiment_commands:bench", "Score an agent on the frozen benchmark suite."),
    "exploit": ("actors.cli.experiment_commands:exploit", "Search for the opponents that do best against an agent."),
    "verify": ("replay.cli:verify", "Replay every episode of a log and check its integrity."),
    "show": ("replay.cli:show", "Print one logged episode, step by step."),
    "regret": ("replay.cli:regret", "Estimate the regret of each decision in a logged episode."),
    "fork": ("actors.cli.evaluation_commands:fork", "Replay a logged episode with one action changed."),
    "judge": ("actors.cli.evaluation_commands:judge", "Let a model find the lies in the text of logged messages."),
    "report": ("replay.cli:report", "Write an HTML report with charts and an episode viewer."),
    "export": ("replay.cli:export", "Export a log as JSONL or Parquet."),
    "train": ("trainers.cli:train", "Train a LoRA adapter with SFT and GRPO, and evaluate it."),
    "serve-model": ("trainers.cli:serve_model", "Serve a recipe's model with vLLM to trainers on other nodes."),
    "launch": ("trainers.cli:launch", "Run a training recipe on Hugging Face Jobs."),
}
_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and print any expected error as one line.

    SIGTERM and SIGHUP are handled like Ctrl-C, so that the command can close its log.

    Args:
        arguments: The command-line arguments. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 for a `SpeedRunError`, 2 for a usage error, 130 after an interruption, and 141
        if standard output was closed.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        if arguments is None:
            arguments = sys.argv[1:]
            _import_command(arguments[0] if arguments else None)
        create_app(arguments[0] if arguments else None)(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        _print_error(" ".join(str(error).split()))
        return _EXIT_USAGE_ERROR
    except SpeedRunError as error:
        for note in getattr(error, "__notes__", ()):
            print(*map(escape_control_characters, note.splitlines()), sep="\n", file=sys.stderr)
        _print_error(str(error))
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        _print_error("interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        sys.stdout = None  # Otherwise Python would flush it again at exit, and report that error.
        return _EXIT_BROKEN_PIPE
    return _EXIT_SUCCESS


def _import_command(name: str | None) -> None:
    """Import the command `name` if there is one, and exempt its libraries' objects from all garbage collections."""
    if name in COMMANDS:
        gc.disable()
        try:
            importlib.import_module(COMMANDS[name][0].partition(":")[0])
            gc.freeze()
        finally:
            gc.enable()


def create_app(selected_command: str | None = None) -> App:
    """Create the Cyclopts application, with every command registered but not imported.

    The help of `selected_command` starts with its function's docstring, and that of the others with their summaries.
    """
    app = App(
        name="speedrun",
        help="Evaluate and train language models in a social game with hidden motives.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for index, (name, (function_reference, summary)) in enumerate(COMMANDS.items()):
        app.command(function_reference, name=name, help=None if name == selected_command else summary, sort_key=index)
    return app


def _print_error(message: str) -> None:
    print(f"speedrun: {escape_control_characters(message)}", file=sys.stderr)
