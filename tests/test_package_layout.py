"""Checks the rules of the package layout that import-linter cannot express."""

import ast
from collections import Counter

from actors.infra.source_bundle import PACKAGES
from tests.support.processes import ROOT

MAX_MODULES_PER_DIRECTORY = 16
MODULE_PATHS = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def test_no_directory_exceeds_the_module_limit():
    module_counts = Counter(path.parent for path in MODULE_PATHS)
    assert [directory for directory, count in module_counts.items() if count > MAX_MODULES_PER_DIRECTORY] == []


def test_subpackage_initializers_hold_only_a_docstring():
    initializers = [path for path in MODULE_PATHS if path.name == "__init__.py" and path.parent.parent != ROOT]
    assert [path for path in initializers if len(ast.parse(path.read_text()).body) != 1] == []


def test_only_command_line_modules_import_cyclopts():
    importers = [path.relative_to(ROOT) for path in MODULE_PATHS if "from cyclopts" in path.read_text()]
    assert [path for path in importers if path.parts[1] not in ("cli", "cli.py")] == []
