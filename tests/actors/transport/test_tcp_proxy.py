"""The TCP proxy is a standalone script. `test_memory_bounds.py` tests how it relays connections."""

import ast
import sys
from pathlib import Path

from actors.transport import tcp_proxy


def test_proxy_script_imports_only_standard_library():
    module_names = []
    for node in ast.walk(ast.parse(Path(tcp_proxy.__file__).read_text())):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names.append(node.module)
    assert {name.partition(".")[0] for name in module_names} <= sys.stdlib_module_names
