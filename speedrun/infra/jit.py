"""The decorators that compile the rules with Numba.

Numba's disk cache does not detect an edit to a callee in another file, so the name of the cache directory is a hash of
every module in the `speedrun` package. Compiled code in another package may therefore call only functions of its own
file and of `speedrun`.

The Numba version that vLLM pins cannot index an array by an enum member, so compiled code indexes by `.value`.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs


def compute_cache_key(package_directory: Path) -> str:
    """Return a hash of every Python source file under `package_directory`, including those of its subpackages."""
    sources = b"".join(path.read_bytes() for path in sorted(package_directory.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def _create_cache_directory() -> str | None:
    """Create the cache directory for the current sources and return its path.

    Returns:
        None if the directory is not writable, as in a read-only container. Each process then compiles on its own.
    """
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("speedrun")
    directory = Path(root, compute_cache_key(Path(__file__).parents[1]))
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return str(directory) if os.access(directory, os.W_OK) else None


_CACHE_DIRECTORY = _create_cache_directory()


def jit_compile[Function: Callable[..., object]](function: Function, *, nogil: bool = False) -> Function:
    """Compile a function that Python code calls, and cache the machine code on disk.

    Args:
        function: A function that allocates no arrays, because it is compiled without reference counting.
        nogil: Whether the compiled function releases the GIL.
    """
    user_cache_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _CACHE_DIRECTORY
    try:
        dispatcher = numba.njit(function, cache=bool(_CACHE_DIRECTORY), error_model="numpy", nogil=nogil, _nrt=False)
    finally:
        numba.config.CACHE_DIR = user_cache_directory
    return cast(Function, dispatcher)


def jit_compile_nogil[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a loop for `RangeThreadPool`, which releases the GIL.

    Other compiled functions hold the GIL, because releasing it would only add the wait to reacquire it.
    """
    return jit_compile(function, nogil=True)


def jit_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Register a function to be inlined into its compiled callers. A call from Python runs it interpreted."""
    return cast(Function, numba.extending.register_jitable(error_model="numpy", _nrt=False, forceinline=True)(function))


@jit_inline
def zero_unless[Number: (int, float)](condition: bool, value: Number) -> Number:
    """Return the finite `value` if `condition` is true, and otherwise zero with the sign of `value`.

    The multiplication never compiles to a branch, whereas `select_branchless` on scalar floats can, because x86 has no
    conditional move for them.
    """
    return value * condition


def select_branchless[Number: (bool, int, float)](condition: bool, if_true: Number, if_false: Number) -> Number:
    """Return `if_true if condition else if_false`, compiled without a branch.

    Use it for a condition that the CPU cannot predict. Both values are always evaluated.
    """
    return if_true if condition else if_false


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _emit_select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Emit an LLVM `select` instruction marked unpredictable, which LLVM does not convert back into a branch."""
    value_type = typing_context.unify_types(numba.types.unliteral(if_true), numba.types.unliteral(if_false))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        instruction = builder.select(*arguments)
        instruction.set_metadata("unpredictable", builder.module.add_metadata([]))
        return instruction

    return value_type(numba.types.boolean, value_type, value_type), generate_code


# Numba requires this function and the one that it returns to have identical signatures, annotations included.
@numba.extending.overload(select_branchless, jit_options={"_nrt": False, "forceinline": True})
def _overload_select_branchless(condition, if_true, if_false):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    return lambda condition, if_true, if_false: _emit_select(condition, if_true, if_false)
