"""Starts and stops a vLLM server, using only its command line.

vLLM runs in separate processes, so it shares no thread, CUDA stream or allocator with its clients, and its memory is
free once it has stopped. `supervisor` stops it even if the process that started it is killed.
"""

import contextlib
import json
import math
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from actors.backends.vllm_api.client import API_KEY_VARIABLE, MAX_SEQUENCES, UNIX_ADDRESS_PREFIX, VLLMClient
from actors.backends.vllm_api.supervisor import ServerCommand
from actors.errors import ModelError
from actors.infra.child_process import ChildProcess, start_child_process

# The number of adapters that one batch can use. Further adapters are swapped in from the host's memory.
GPU_ADAPTER_COUNT = 4
_HOST_ADAPTER_COUNT = 16
# The values that vLLM accepts for `max_lora_rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_DEFAULT_OPTIONS = {
    "enable_prefix_caching": True,
    "generation_config": "vllm",
    "logprobs_mode": "processed_logprobs",
    "max_num_seqs": MAX_SEQUENCES,
    # This limits the activations, which `memory.ENGINE_WORKSPACE_BYTES` must cover.
    "max_num_batched_tokens": 8192,
    "uvicorn_log_level": "warning",
}
_DEFAULT_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # This is the address at which the engine's own processes meet.
}
# vLLM deprecates this module for `vllm serve`, which some builds for CPUs cannot run.
_SERVER_ARGUMENTS = ("-W", "ignore::DeprecationWarning", "-m", "vllm.entrypoints.openai.api_server")


def round_lora_rank(rank: int) -> int:
    """Return the lowest `max_lora_rank` that vLLM accepts and that is at least `rank`."""
    return next((allowed_rank for allowed_rank in _LORA_RANKS if allowed_rank >= rank), rank)


def build_lora_options(rank: int | None) -> dict[str, object]:
    """Return the engine options for adapters up to `rank`. With None, the engine accepts no adapter."""
    if not rank:
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": round_lora_rank(rank),
        "max_loras": GPU_ADAPTER_COUNT,
        "max_cpu_loras": _HOST_ADAPTER_COUNT,
    }


def format_options(options: Mapping[str, object]) -> list[str]:
    """Convert keyword arguments of `vllm.LLM` to vLLM's flags. None selects vLLM's default.

    Raises:
        ModelError: A value has no form on the command line.
    """
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        match value:
            case None:
                pass
            # These flags are off by default, and some have no negated form.
            case False if name.startswith(("disable_log", "trust_")):
                pass
            case bool():
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            case str() | int() | float() | os.PathLike():
                flags.append(f"--{flag}={value}")
            case list() | tuple():
                flags += [f"--{flag}", *map(str, value)]
            case dict():
                flags.append(f"--{flag}={json.dumps(value, default=str)}")
            case _ if name.endswith("dtype"):
                flags.append(f"--{flag}={str(value).removeprefix('torch.')}")
            case _:
                raise ModelError(
                    f"the engine option {name} has the type {type(value).__name__}; expected a number, a string, a "
                    "bool, a list or a dict"
                )
    return flags


@contextlib.contextmanager
def start_private_server(
    model_name: str, options: Mapping[str, object], environment: Mapping[str, str]
) -> Iterator[VLLMClient]:
    """Run a server for the duration of the context, and yield its client once it is ready.

    The server listens on a Unix socket in a directory that only this user can enter, so neither another user nor a
    web page can reach it.

    Args:
        model_name: The Hub name or directory of the base model.
        options: The engine's options, as keyword arguments of `vllm.LLM`.
        environment: The server's environment variables.

    Raises:
        SpeedRunError: The server exited before it was ready.
    """
    socket_directory = Path(tempfile.gettempdir(), f"speedrun-{secrets.token_hex(6)}")
    socket_path = socket_directory / "vllm"
    client = VLLMClient(f"{UNIX_ADDRESS_PREFIX}{socket_path}")
    options = {**options, "uds": socket_path}
    with _start_server(model_name, options, environment, str(socket_directory)) as process:
        client.wait_until_ready(math.inf, process.raise_if_failed)  # The download of a model can take any time.
        yield client


def run_network_server(
    model_name: str, options: Mapping[str, object], environment: Mapping[str, str], host: str, port: int
) -> None:
    """Run a server on a TCP port until it exits. The other arguments are those of `start_private_server`.

    Raises:
        SpeedRunError: `environment` has no `VLLM_API_KEY`, or the server failed.
    """
    if not environment.get(API_KEY_VARIABLE):
        raise ModelError(
            f"a vLLM server on a TCP port needs an API key, because its clients can make it load files. Set "
            f"{API_KEY_VARIABLE} to the same random string for the server and its clients"
        )
    options = {**options, "host": host, "port": port, "middleware": "actors.backends.vllm_api.access.APIKeyMiddleware"}
    with _start_server(model_name, options, environment, None) as process:
        process.wait()


@contextlib.contextmanager
def _start_server(
    model_name: str, options: Mapping[str, object], environment: Mapping[str, str], socket_directory: str | None
) -> Iterator[ChildProcess]:
    flags = format_options({"model": model_name, **_DEFAULT_OPTIONS, **options})
    command = ServerCommand(model_name, [*_SERVER_ARGUMENTS, *flags], socket_directory)
    environment = {**_DEFAULT_ENVIRONMENT, **environment, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    print(f"starting vLLM with {model_name}", file=sys.stderr, flush=True)
    with start_child_process("vLLM", ["-m", "actors.backends.vllm_api.supervisor"], environment) as process:
        process.send(msgspec.json.encode(command))
        yield process
