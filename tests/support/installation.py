"""Builds SpeedRun and installs it into a virtual environment outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from numba.core.caching import UserProvidedCacheLocator

from actors.infra.source_bundle import PACKAGES
from speedrun.infra import jit
from tests.support.processes import ROOT

UV = (sys.executable, "-m", "uv")


def copy_project(directory):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, directory / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    return directory


def build_wheel(project_directory):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=project_directory, check=True)
    (wheel,) = project_directory.glob("dist/*.whl")
    return wheel


class Installation:
    """An initially empty virtual environment."""

    def __init__(self, directory):
        self.directory = directory / "venv"
        venv.create(self.directory, symlinks=True)
        self.python, self.speedrun = self.directory / "bin/python", self.directory / "bin/speedrun"
        (self.site_packages,) = self.directory.glob("lib/*/site-packages")

    def install(self, *arguments):
        subprocess.run([*UV, "pip", "install", "--quiet", "--python", self.python, *arguments], check=True)

    def share_libraries(self):
        """Make the test environment's libraries importable, but not its editable installation of SpeedRun."""
        (self.site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def share_numba_cache(self, source_directory=None):
        """Return variables with which SpeedRun in `source_directory` loads the rules that the checkout has compiled.

        Numba names a cache directory after the path of the source, and validates its entries by the source's hash.
        """
        get_name = UserProvidedCacheLocator.get_suitable_cache_subpath
        checkout_cache, root = Path(jit._CACHE_DIRECTORY), self.directory.parent / "numba-cache"
        for path in (path for package in PACKAGES for path in (ROOT / package).rglob("__init__.py")):
            (target := checkout_cache / get_name(path)).mkdir(exist_ok=True)
            installed_path = (source_directory or self.site_packages) / path.relative_to(ROOT)
            link = root / checkout_cache.name / get_name(installed_path)
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        return {"NUMBA_CACHE_DIR": str(root)}
