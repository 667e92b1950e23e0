"""Derives reproducible seeds from labels and other seeds."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Return a 64-bit hash of `parts` that is the same in every process.

    The hash covers `repr(parts)`, so renaming the class or a field of an argument changes the seed.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
