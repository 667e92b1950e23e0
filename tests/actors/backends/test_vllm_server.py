"""Tests of the vLLM server's command line and client that need no vLLM."""

import sys

import pytest

from actors import ModelError
from actors.backends.vllm_api.client import ServerUnreachableError, VLLMClient
from actors.backends.vllm_api.server import build_lora_options, format_options, run_network_server, start_private_server
from speedrun import SpeedRunError
from tests.support.wire_client import find_free_port


def test_keyword_arguments_become_flags():
    options = {
        "max_model_len": -1,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "trust_remote_code": False,
        "revision": None,
        "hf_overrides": {"rope_theta": 1},
        "cudagraph_capture_sizes": [1, 2],
    }
    assert format_options(options) == [
        "--max-model-len=-1",
        "--enforce-eager",
        "--no-enable-prefix-caching",
        '--hf-overrides={"rope_theta": 1}',
        *("--cudagraph-capture-sizes", "1", "2"),
    ]
    with pytest.raises(ModelError, match="engine option hf_overrides has the type function"):
        format_options({"hf_overrides": lambda config: config})


@pytest.mark.parametrize(("rank", "expected"), [(1, 8), (32, 32), (33, 64), (None, None)])
def test_adapter_rank_is_rounded_up_to_one_that_vllm_accepts(rank, expected):
    assert build_lora_options(rank).get("max_lora_rank") == expected


def test_network_server_does_not_start_without_an_api_key():
    with pytest.raises(ModelError, match="needs an API key"):
        run_network_server("some/model", {}, {}, "127.0.0.1", find_free_port())


def test_server_that_exits_during_its_start_is_reported_and_leaves_no_socket_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    environment = {"PYTHONPATH": ":".join(sys.path)}
    with (
        pytest.raises(SpeedRunError, match=r"vLLM exited with status \d while it ran some/model"),
        start_private_server("some/model", {"no_such_option": 1}, environment),
    ):
        pytest.fail("the server started")
    assert not list(tmp_path.iterdir())


def test_unreachable_server_is_named_after_the_timeout():
    address = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(ServerUnreachableError, match=rf"vLLM server at {address}: .*; waited 0\.1 s"):
        VLLMClient(address).wait_until_ready(0.1)


def test_invalid_api_key_is_not_printed(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\n")
    with pytest.raises(ModelError, match="VLLM_API_KEY must contain only printable") as error:
        VLLMClient("http://127.0.0.1:1")
    assert "secret" not in str(error.value)
