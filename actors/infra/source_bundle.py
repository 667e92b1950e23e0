"""Lists SpeedRun's installed files and requirements.

SpeedRun is not on a package index, so Ray nodes, Hugging Face jobs and Spaces receive a copy of this installation.
"""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from speedrun.infra.user_code.sources import OWN_PACKAGES

SOURCE_ROOT = Path(__file__).parents[2]
PACKAGES = OWN_PACKAGES
_FILE_PATTERNS = (
    *(f"{package}/**/*.py" for package in PACKAGES),
    "speedrun/observations/phrasings.toml",
    *(f"replay/report/*.{suffix}" for suffix in ("html", "css", "js")),
    *(f"actors/server/space/{name}" for name in ("Dockerfile", "README.md", "openenv.yaml")),
    "speedrun/scenarios/*.toml",
    "trainers/recipes/*.toml",
    "trainers/jobs/constraints-gpu.txt",
)


def list_package_files() -> dict[str, Path]:
    """Return the path of each installed file, keyed by its POSIX path relative to `SOURCE_ROOT`.

    Only files that match a known pattern and are not hidden are listed, so that no log or key is copied by accident.
    """
    matches = [path.relative_to(SOURCE_ROOT) for pattern in _FILE_PATTERNS for path in SOURCE_ROOT.glob(pattern)]
    return {
        relative_path.as_posix(): SOURCE_ROOT / relative_path
        for relative_path in sorted(matches)
        if not any(part.startswith(".") for part in relative_path.parts)
    }


def list_requirements(extras: Sequence[str]) -> list[str]:
    """Return the installed package's requirements and those of `extras`, without markers or duplicates."""
    requirements = []
    for requirement in map(Requirement, importlib.metadata.requires("speedrun") or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            requirement.marker = None
            requirements.append(str(requirement))
    return list(dict.fromkeys(requirements))
