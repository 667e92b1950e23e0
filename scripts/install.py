"""Create a virtual environment with uv, and install requirements into it from wheels.

The Makefile runs this with the machine's default Python, so it imports only the standard library.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = "constraints.txt"
UV_ENVIRONMENT = ROOT / ".venv-uv"
UV = UV_ENVIRONMENT / "bin/uv"
WHEELS_ONLY = ("--only-binary", ":all:")
# The value of --torch-backend that takes PyTorch from the same index as every other package.
DEFAULT_INDEX = "none"


def run_command(*command: object) -> None:
    """Run `command` in the repository, and exit with its status if it fails."""
    if status := subprocess.run([str(argument) for argument in command], cwd=ROOT).returncode:
        sys.exit(status)


def read_output(*command: object) -> str:
    """Return the stripped standard output of `command`, or "" if its program does not exist."""
    try:
        return subprocess.run([str(argument) for argument in command], capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def install_uv() -> None:
    """Install the pinned version of uv into `UV_ENVIRONMENT`, unless it is there already."""
    (pin,) = (line for line in (ROOT / CONSTRAINTS).read_text().splitlines() if line.startswith("uv=="))
    if read_output(UV, "--version").split()[:2] != pin.split("=="):
        venv.create(UV_ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
        run_command(UV_ENVIRONMENT / "bin/python", "-m", "pip", "install", "--quiet", *WHEELS_ONLY, pin)


def create_environment(directory: Path, python_version: str) -> None:
    """Create a virtual environment in `directory`. An existing one is replaced only if its Python differs."""
    print_version = "import sysconfig; print(sysconfig.get_python_version())"
    if read_output(directory / "bin/python", "-c", print_version) != python_version:
        run_command(UV, "venv", "--clear", "--force", "--seed", "--no-project", "--python", python_version, directory)


def select_torch_options(directory: Path, backend: str) -> list[str]:
    """Return the options of `uv pip install` that select a build of PyTorch.

    With "auto", uv takes the build for this machine's GPU driver, or the CPU build, from PyTorch's own index.
    If that index is unreachable or lacks the pinned version, the default index's build is used.
    """
    if backend == DEFAULT_INDEX:
        return []
    options = ["--torch-backend", backend]
    if backend != "auto":
        return options
    dry_run = [str(UV), "pip", "install", "--python", str(directory), "--constraints", CONSTRAINTS, *WHEELS_ONLY]
    dry_run += ["--dry-run", "--reinstall", "--no-deps"]
    environment = os.environ | {"UV_HTTP_RETRIES": "1"}
    result = subprocess.run([*dry_run, *options, "torch"], cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return options
    last_error_line = result.stderr.strip().rpartition("\n")[2].strip()
    print(
        f"Cannot resolve torch from PyTorch's own index ({last_error_line}).\n"
        "Using the default index's build, which on Linux includes the CUDA libraries.",
        file=sys.stderr,
    )
    return []


def main() -> None:
    """Parse the command line, create the environment and install the requirements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the virtual environment")
    parser.add_argument("--python", required=True, help="its Python version, such as 3.14")
    parser.add_argument("--torch-backend", default=DEFAULT_INDEX, help=f"a backend of uv, or {DEFAULT_INDEX}")
    arguments, requirements = parser.parse_known_args()
    directory = arguments.directory.resolve()
    install_uv()
    create_environment(directory, arguments.python)
    torch_options = select_torch_options(directory, arguments.torch_backend)
    run_command(UV, "pip", "install", "--python", directory, *WHEELS_ONLY, *torch_options, *requirements)


if __name__ == "__main__":
    main()
