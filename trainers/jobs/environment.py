"""Selects the container image, the Python version and the pinned packages of a job."""

from collections.abc import Sequence
from typing import NamedTuple

from actors.infra.source_bundle import SOURCE_ROOT, list_requirements
from trainers.config.recipe import Recipe

PYTHON_VERSION = "3.14"
# Both paths are relative to the uploaded source.
REQUIREMENTS_FILE = "requirements.txt"
CONSTRAINTS_FILE = "trainers/jobs/constraints-gpu.txt"


class JobEnvironment(NamedTuple):
    """The software that a job runs on.

    Attributes:
        image: The container image.
        requirements: The text of `REQUIREMENTS_FILE`.
    """

    image: str
    requirements: str


def _read_pinned_version(package: str) -> str:
    lines = (SOURCE_ROOT / CONSTRAINTS_FILE).read_text().splitlines()
    return next(line.removeprefix(f"{package}==") for line in lines if line.startswith(f"{package}=="))


def build_environment(recipe: Recipe, *, has_gpu: bool) -> JobEnvironment:
    """Select the image and the requirements for `recipe`.

    vLLM compiles kernels at run time, so it gets the image of its pinned version, which has nvcc. Both images have
    uv, `PYTHON_VERSION` and the C compiler that Triton needs.
    """
    extras = ["train"]
    image = f"astral/uv:python{PYTHON_VERSION}-trixie"
    if recipe.engine == "vllm" or recipe.vllm_server or (recipe.engine == "auto" and has_gpu):
        extras.append("vllm")
        image = f"vllm/vllm-openai:v{_read_pinned_version('vllm')}"
    if recipe.load_in_4bit:
        extras.append("quantized")
    return JobEnvironment(image, "\n".join([f"--constraint {CONSTRAINTS_FILE}", *list_requirements(extras), ""]))


def build_uv_command(source_directory: str, packages: Sequence[str]) -> list[str]:
    """Return the command prefix that installs the requirements and `packages`, and hides the image's own packages."""
    return [
        "uv",
        "run",
        "--no-project",
        "--isolated",
        f"--python={PYTHON_VERSION}",
        f"--with-requirements={source_directory}/{REQUIREMENTS_FILE}",
        *(f"--with={package}" for package in packages),
    ]
