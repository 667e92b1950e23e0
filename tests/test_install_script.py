"""Tests scripts/install.py, which the Makefile runs."""

import subprocess
import sys
import sysconfig

import pytest
from uv import find_uv_bin

from tests.support.module_loading import import_script
from tests.support.processes import ROOT


@pytest.fixture
def install_module():
    module = import_script(ROOT / "scripts/install.py")
    module.UV = find_uv_bin()
    return module


def test_environment_is_replaced_only_if_its_python_differs(install_module, tmp_path):
    version, directory = sysconfig.get_python_version(), tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (directory / "marker").touch()
    install_module.create_environment(directory, version)
    assert (directory / "marker").exists()

    (python := directory / "bin/python").unlink()
    python.write_text("#!/bin/sh\necho 3.11")
    python.chmod(0o755)
    install_module.create_environment(directory, version)
    assert not (directory / "marker").exists()
    assert install_module.read_output(python, "--version").startswith(f"Python {version}.")


@pytest.mark.parametrize(
    ("backend", "dry_run_status", "expected"),
    [
        ("auto", 0, ["--torch-backend", "auto"]),
        ("auto", 2, []),
        ("cpu", 2, ["--torch-backend", "cpu"]),
        ("none", 0, []),
    ],
)
def test_only_the_automatic_backend_falls_back_to_the_default_index(
    install_module, tmp_path, capsys, backend, dry_run_status, expected
):
    install_module.UV = tmp_path / "uv"
    install_module.UV.write_text(f"#!/bin/sh\necho '  cause: timed out' >&2\nexit {dry_run_status}")
    install_module.UV.chmod(0o755)
    assert install_module.select_torch_options(tmp_path, backend) == expected
    assert ("timed out" in capsys.readouterr().err) == (backend == "auto" and not expected)
