"""Inspects a function: the names that its bytecode reads and mutates, and the cells of its closure."""

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_ITEM_ASSIGNMENTS = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATING_METHODS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CONSTRUCTORS = ("__init__", "__post_init__")


class CodeSummary(NamedTuple):
    """A summary of the bytecode of a function and of the functions nested in it.

    Attributes:
        definition: The bytecode, names and constants as text. It does not depend on the file or the line numbers.
        global_names: The globals that the code reads.
        attribute_names: The attributes that the code reads, of any object.
        mutated_names: The variables and attributes that the code assigns or mutates. It is empty for a constructor.
    """

    definition: str
    global_names: frozenset[str]
    attribute_names: frozenset[str]
    mutated_names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def summarize_code(function_code: CodeType) -> CodeSummary:
    """Return the summary of a function's code object."""
    definition: list[object] = []
    instructions: list[dis.Instruction] = []
    for code in walk_code(function_code):
        constants = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in code.co_consts]
        definition += [code.co_code, code.co_names, [item for item in constants if not isinstance(item, CodeType)]]
        instructions += dis.get_instructions(code)
    return CodeSummary(
        ascii(definition),
        frozenset(instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"),
        frozenset(instruction.argval for instruction in instructions if instruction.opname == "LOAD_ATTR"),
        frozenset(() if function_code.co_name in _CONSTRUCTORS else _iter_mutated_names(instructions)),
    )


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all code objects that are nested in it, depth first."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def iter_closure_variables(function: FunctionType) -> Iterator[tuple[str, object, CellType]]:
    """Yield the name, the value and the cell of each variable in the closure of `function` that has a value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            yield name, cell.cell_contents, cell


def _iter_mutated_names(instructions: list[dis.Instruction]) -> Iterator[str]:
    """Yield the names that are assigned, and those in an expression such as `self.memory[key]` that is mutated."""
    yield from (instruction.argval for instruction in instructions if instruction.opname in _ASSIGNMENTS)
    mutation_starts = {
        _get_start_position(instruction)
        for instruction in instructions
        if instruction.opname in _ITEM_ASSIGNMENTS
        or (instruction.opname == "LOAD_ATTR" and instruction.argval in _MUTATING_METHODS)
    }
    for instruction in instructions:
        is_name_load = instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str)
        if is_name_load and _get_start_position(instruction) in mutation_starts:
            yield instruction.argval


def _get_start_position(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
