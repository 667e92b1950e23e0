"""Transfers the variables of a user's modules to a second copy of those modules.

A variable that cannot be pickled, such as a lock or a client, keeps the value that the second import gave it.
"""

import contextlib
import enum
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from speedrun.infra.user_code.bytecode import iter_closure_variables

# The module's name, a global's name, and the attribute path from that global to the variable.
type _VariableKey = tuple[str, ...]
# A variable's key, its value and its setter.
type _Variable = tuple[_VariableKey, object, Callable[[Any], None]]


def dump_variables(modules: Mapping[str, ModuleType]) -> bytes:
    """Pickle all variables of `modules` together, so that those which refer to one object still do."""
    values = {}
    for module in modules.values():
        for key, value, _ in _iter_variables(module):
            with contextlib.suppress(Exception):
                pickle.dumps(value)
                values[key] = value
    return pickle.dumps(values)


def restore_variables(data: bytes, import_module: Callable[[str], ModuleType]) -> None:
    """Assign the variables in `data`, a result of `dump_variables`, to the modules that `import_module` returns."""
    values: dict[_VariableKey, object] = pickle.loads(data)
    for module in map(import_module, dict.fromkeys(key[0] for key in values)):
        for key, _, set_value in list(_iter_variables(module)):
            if key in values:
                set_value(values.pop(key))
    for key, value in values.items():  # The remaining variables were created after the import.
        module_name, *owner_path, name = key
        with contextlib.suppress(AttributeError):
            setattr(functools.reduce(getattr, owner_path, import_module(module_name)), name, value)


def _iter_variables(module: ModuleType) -> Iterator[_Variable]:
    """Yield the key, the value and a setter of each global, and of the state in the module's classes and functions."""
    for key, value, set_value in _iter_attributes((module.__name__,), module):
        yield key, value, set_value
        if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
            yield from (variable for variable in _iter_attributes(key, value) if _is_data(variable[1]))
            if isinstance(value, FunctionType):
                yield from _iter_function_variables(key, value)


def _iter_attributes(owner_key: _VariableKey, owner: object) -> Iterator[_Variable]:
    for name, value in list(vars(owner).items()):
        if not name.startswith("__"):
            yield (*owner_key, name), value, functools.partial(setattr, owner, name)


def _iter_function_variables(key: _VariableKey, function: FunctionType) -> Iterator[_Variable]:
    for name in ("__defaults__", "__kwdefaults__"):
        yield (*key, name), getattr(function, name), functools.partial(setattr, function, name)
    for name, value, cell in iter_closure_variables(function):
        yield (*key, "__closure__", name), value, functools.partial(setattr, cell, "cell_contents")


def _is_data(value: object) -> bool:
    """Return whether a class attribute is a variable, and not a method, another descriptor or a member of an enum."""
    return not (inspect.isroutine(value) or hasattr(type(value), "__get__") or isinstance(value, enum.Enum))
