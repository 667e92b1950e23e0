"""A pytest plugin that selects and orders the tests, and fails a skip that CI could avoid."""

import os
from pathlib import Path

import pytest

# These need PyTorch, and actors/cluster also needs Ray.
MODEL_TESTS = (
    "trainers",
    "test_examples_with_models.py",
    "actors/cluster",
    "actors/backends/test_chat_template.py",
    "actors/backends/test_decoding.py",
    "actors/backends/test_llama_cpp.py",
    "actors/backends/test_model_families.py",
    "actors/backends/test_opponent_head.py",
    "actors/backends/test_transformers_agent.py",
    "actors/backends/test_vllm_agent.py",
)
# Only these skips are allowed in CI, which lacks a kernel permission, a GPU and the time to install other tools.
NAMESPACES_SKIP_REASON = "the kernel does not permit network namespaces"
VLLM_SKIP_REASON = "set SPEEDRUN_TEST_VLLM=1 where vLLM is installed"
LLAMA_CPP_SKIP_REASON = "set SPEEDRUN_TEST_LLAMA_SERVER to the path of llama-server"
VERIFIERS_SKIP_REASON = "run make .venv-verifiers/installed"
_ALLOWED_SKIP_REASONS = (NAMESPACES_SKIP_REASON, VLLM_SKIP_REASON, LLAMA_CPP_SKIP_REASON, VERIFIERS_SKIP_REASON)


def pytest_addoption(parser):
    parser.addoption("--without-models", action="store_true", help="exclude the tests that need PyTorch or Ray")
    parser.addoption("--without-fast", action="store_true", help="exclude the tests that `make test-fast` runs")


def is_model_test(path):
    return any(path.is_relative_to(Path(__file__).parents[1] / name) for name in MODEL_TESTS)


def pytest_ignore_collect(collection_path, config):
    return True if is_model_test(collection_path) and config.getoption("--without-models") else None


def pytest_collection_modifyitems(config, items):
    """Apply --without-fast, and start with the slow files, so that the workers finish together."""
    if config.getoption("--without-fast"):
        items[:] = [item for item in items if is_model_test(item.path) or item.get_closest_marker("slow")]
    slow_paths = {item.path for item in items if item.get_closest_marker("slow") or item.path.stem == "test_installing"}
    items.sort(key=lambda item: (not is_model_test(item.path), item.path not in slow_paths))


def fail_unexpected_skip(report):
    if report.skipped and os.environ.get("CI") and not report.longrepr[2].endswith(_ALLOWED_SKIP_REASONS):
        report.outcome, report.longrepr = "failed", f"CI must run this test. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))
