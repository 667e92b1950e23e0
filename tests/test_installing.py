"""Installs SpeedRun outside the checkout, from a wheel and from a git URL, for the Python that runs the tests."""

import ast
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from actors.infra.source_bundle import PACKAGES, list_package_files
from tests.support.installation import UV, Installation, build_wheel, copy_project
from tests.support.processes import ROOT, require_programs
from trainers.jobs.environment import CONSTRAINTS_FILE, PYTHON_VERSION

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def create_git_url(project_directory):
    require_programs("git")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all"
    subprocess.run(commit, shell=True, cwd=project_directory, check=True)
    return f"git+{project_directory.as_uri()}"


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """Has only the declared dependencies. Both sources share it, so that those are byte-compiled once."""
    return Installation(tmp_path_factory.mktemp("installation"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_verifies_evaluates_and_reports(installation, process_runner, tmp_path, source):
    project_directory = copy_project(tmp_path / "project")
    url = build_wheel(project_directory).as_uri() if source == "wheel" else create_git_url(project_directory)
    installation.install("--constraints", ROOT / "constraints.txt", f"speedrun @ {url}")
    assert all((installation.site_packages / name).is_file() for name in list_package_files())
    origin = json.loads(next(installation.site_packages.glob("speedrun-*/direct_url.json")).read_text())
    assert origin["url"] == url.removeprefix("git+")

    def run_command(*arguments):
        return process_runner.start(*arguments, program=[installation.speedrun], env=installation.share_numba_cache())

    summary = run_command("run", "--episodes", 2, "--json").read_json_output()
    assert summary["steps"] == 40
    assert run_command("verify", "speedrun.db", "--json").read_json_output()["runs"] == [summary]
    options = "--agent", "hermit", "--pool", "hard", "--episodes", 3, "--regret", 0, "--json"
    assert run_command("eval", *options).read_json_output()["results"][0]["episodes"] == 3
    installation.install("--constraints", ROOT / "constraints.txt", f"speedrun[report] @ {url}")
    shutil.rmtree(project_directory)
    run_command("report", "eval.db", "--regret", 0).assert_success()
    assert "3 episodes" in (tmp_path / "report.html").read_text()


def list_requirements(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in PROJECT["optional-dependencies"][extra])]
    return list(map(Requirement, lines))


def test_every_imported_library_is_declared():
    imported_modules = set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported_modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported_modules.add(node.module.partition(".")[0])
    libraries = imported_modules - sys.stdlib_module_names - set(PACKAGES)
    distributions = {
        canonicalize_name({"zmq": "pyzmq", "PIL": "pillow"}.get(library, library)) for library in libraries
    }
    requirements = list_requirements(*PROJECT["optional-dependencies"].keys() - {"dev"})
    assert distributions - {canonicalize_name(requirement.name) for requirement in requirements} == set()


@pytest.mark.parametrize(
    ("path", "extras"),
    [
        ("constraints.txt", PROJECT["optional-dependencies"].keys() - {"vllm"}),
        (CONSTRAINTS_FILE, ["train", "quantized", "report", "vllm"]),
    ],
)
def test_constraints_pin_every_requirement_within_its_range(path, extras):
    text = (ROOT / path).read_text()
    pins = dict(line.split()[0].split("==") for line in text.splitlines() if not line.startswith("#"))
    for requirement in list_requirements(*extras):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert "://" not in text


def test_vllm_and_openenv_extras_do_not_resolve_together(process_runner):
    command = "pip", "compile", ROOT / "pyproject.toml", "--python-version", PYTHON_VERSION, "--all-extras"
    result = process_runner.start(*command, program=UV).wait_for_exit()
    assert result.returncode == 1
    assert "No solution found" in result.stderr_text
    assert "fastapi" in result.stderr_text or "mcp" in result.stderr_text


def test_images_and_metadata_use_the_project_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert version == PYTHON_VERSION
    assert importlib.metadata.metadata("speedrun")["Requires-Python"] == f">={version}"
    assert (ROOT / "actors/server/space/Dockerfile").read_text().startswith(f"FROM python:{version}-slim\n")
