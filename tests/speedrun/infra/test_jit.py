"""Tests that an edit to any function that compiled code can call invalidates the Numba cache."""

import ast
import shutil
from pathlib import Path

import pytest

import speedrun
from speedrun.infra import jit

PACKAGE_DIRECTORY = Path(speedrun.__file__).parent


def list_imported_modules(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module)
    return modules


def test_cache_directory_is_named_after_the_key_of_the_entire_package():
    assert Path(jit._CACHE_DIRECTORY).name == jit.compute_cache_key(PACKAGE_DIRECTORY)


@pytest.mark.parametrize("callee_path", ["engine/payoffs.py", "actions/action.py", "constants.py"])
def test_editing_a_callee_outside_the_infra_subpackage_changes_the_cache_key(callee_path, tmp_path):
    package_copy = tmp_path / "speedrun"
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    original_key = jit.compute_cache_key(PACKAGE_DIRECTORY)
    assert jit.compute_cache_key(package_copy) == original_key

    with (package_copy / callee_path).open("a") as file:
        file.write("EDITED = True\n")
    assert jit.compute_cache_key(package_copy) != original_key


def test_compiled_modules_outside_speedrun_import_no_project_package_except_speedrun():
    unhashed_packages = {"replay", "actors", "trainers"}
    paths = [path for package in unhashed_packages for path in (PACKAGE_DIRECTORY.parent / package).rglob("*.py")]
    compiled_paths = [path for path in paths if jit.__name__ in path.read_text()]
    assert compiled_paths
    for path in compiled_paths:
        imported_packages = {module.partition(".")[0] for module in list_imported_modules(path)}
        assert imported_packages.isdisjoint(unhashed_packages), path
