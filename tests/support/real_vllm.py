"""Support for the opt-in tests against a real vLLM. docs/reference/development.md describes how to run them."""

import contextlib
import os
import sys

import httpx2
import pytest

from replay.log.reader import LogReader
from tests.support.models import SMOL, save_tiny_model
from tests.support.processes import wait_until
from tests.support.selection import VLLM_SKIP_REASON
from tests.support.training_runs import is_same_adapter, read_phase_metrics
from tests.support.wire_client import find_free_port

NEEDS_VLLM = [
    pytest.mark.skipif(not os.environ.get("SPEEDRUN_TEST_VLLM"), reason=VLLM_SKIP_REASON),
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("default"),
]
VLLM_TIMEOUT_SECONDS = 900
_OUTPUT_FILE = "server.txt"
_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
# The output goes to a file, because the server would block on a full pipe.
_SERVER_COMMAND = ["sh", "-c", f'exec "$@" > {_OUTPUT_FILE} 2>&1', "sh", sys.executable, "-m", _SERVER_MODULE]


def save_vllm_model(directory):
    """Save a tiny model whose heads have 32 dimensions, the fewest that vLLM's attention kernels support."""
    return save_tiny_model(directory, hidden_size=64, head_dim=32, initializer_range=0.1, max_position_embeddings=2048)


def assert_server_used_the_trained_weights(run_path):
    """Check a run of four GRPO steps, every second of which is sampled, whose actors receive each step's adapter."""
    assert not is_same_adapter(run_path / "sft", run_path / "adapter")
    # The server's probabilities match the trainer's only if it has loaded the new weights.
    key = "sampling/sampling_logp_difference/mean"
    differences = [step[key] for step in read_phase_metrics(run_path, "grpo") if key in step]
    assert len(differences) == 2
    assert max(differences) < 0.1
    with LogReader(run_path / "logs/play.db") as log:
        assert log.read_runs()[-1].header.seats[0].agent == f"vllm:{run_path}/published/step-2"


@contextlib.contextmanager
def run_vllm_server(process_runner, *options, model=SMOL, env=None):
    """Serve `model` on a loopback port with the additional command-line `options`, and yield the server's URL."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    base_options = ["--model", model, "--host", "127.0.0.1", "--port", port, "--max-model-len", 1024, "--enforce-eager"]
    base_options += ["--kv-cache-memory-bytes", 2**28, "--gpu-memory-utilization", 0.01]
    server = process_runner.start(*base_options, *options, program=_SERVER_COMMAND, env=env)

    def is_healthy():
        assert server.poll() is None, (process_runner.directory / _OUTPUT_FILE).read_text()
        try:
            return httpx2.get(f"{url}/health").status_code in (200, 401)
        except httpx2.TransportError:
            return False

    try:
        wait_until(is_healthy, VLLM_TIMEOUT_SECONDS)
        yield url
    finally:
        server.terminate()
        server.wait_for_exit()
