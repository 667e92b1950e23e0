"""Runs coverage-guided fuzzing.

Usage: python -m tests.fuzz TARGET [libFuzzer options, such as -max_total_time=60]
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

# Without compilation, the fuzzer can instrument the rules' branches, and an index out of range raises an error.
os.environ["NUMBA_DISABLE_JIT"] = "1"
with atheris.instrument_imports(include=["speedrun", "replay", "actors"]):
    from tests.fuzz.targets import TARGETS

target = TARGETS[sys.argv[1]]
corpus_directory = tempfile.mkdtemp(prefix="corpus-")
for index, sample in enumerate(target.build_corpus()):
    Path(corpus_directory, str(index)).write_bytes(sample)
arguments = [sys.argv[0], corpus_directory, "-timeout=10", f"-artifact_prefix={corpus_directory}/", *sys.argv[2:]]
atheris.Setup(arguments, target.run)
atheris.Fuzz()
