"""The engines of `vllm:` agents: a private server that agents share, or a server that another process runs."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Sequence

from actors.backends.device_memory import read_device_memory
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import GeneratedReply, GenerationSettings, VLLMClient
from actors.backends.vllm_api.memory import build_agent_memory_options
from actors.backends.vllm_api.server import build_lora_options, round_lora_rank, start_private_server

_ENGINES: weakref.WeakValueDictionary[object, PrivateEngine] = weakref.WeakValueDictionary()
_ENGINES_LOCK = threading.Lock()


class Engine:
    """A running vLLM server, and the adapter that each of its agents has loaded there. It is thread-safe."""

    def __init__(self, client: VLLMClient) -> None:
        """Use the server of `client`."""
        self._client = client
        self._lock = threading.RLock()
        # For each agent's key, its adapter's Hub name or directory, and the adapter's name on the server.
        self._adapters: dict[object, tuple[str | None, str | None]] = {}

    def attach(self, agent_key: object, source: ModelSource) -> None:
        """Load the adapter of `source`, if it has one, in place of the previous adapter of `agent_key`."""
        with self._lock:
            _, previous_name = self._adapters.get(agent_key, (None, None))
            self._load_adapter(agent_key, source.adapter)
            self._client.unload_adapter(previous_name)

    def _load_adapter(self, agent_key: object, adapter: str | None) -> None:
        self._adapters[agent_key] = adapter, self._client.load_adapter(adapter) if adapter else None

    def detach(self, agent_key: object) -> None:
        """Unload the adapter of `agent_key`."""
        with self._lock:
            _, name = self._adapters.pop(agent_key)
            self._client.unload_adapter(name)

    def get_context_length(self) -> float:
        """Return the server's limit on the LLM tokens of a prompt plus its reply."""
        with self._lock:
            return self._client.get_base_model().max_model_len or math.inf

    def generate(
        self, agent_key: object, prompts: Sequence[list[int]], seeds: Sequence[int], settings: GenerationSettings
    ) -> list[GeneratedReply]:
        """Call `VLLMClient.generate` with the adapter of `agent_key`."""
        with self._lock:
            return self._client.generate(self._adapters[agent_key][1], prompts, seeds, settings)


class PrivateEngine(Engine):
    """An engine that this process runs while agents are attached to it.

    It restarts when an agent brings an adapter of a higher rank, so one base model is never in memory twice.
    """

    def __init__(self, base_model: str, options: dict[str, object]) -> None:
        """Create an engine that starts with its first agent. `options` are keyword arguments of `vllm.LLM`."""
        super().__init__(VLLMClient(""))
        self._base_model = base_model
        self._options = options
        self._lora_rank: int | None = None  # This is 0 for a server without adapters, and None without a server.
        self._server_stack = contextlib.ExitStack()
        weakref.finalize(self, self._server_stack.close)

    @classmethod
    def get_or_create(cls, source: ModelSource, options: dict[str, object]) -> PrivateEngine:
        """Return the engine that all agents with the base model of `source` and with `options` share."""
        key = source.base_identity, repr(sorted(options.items()))
        with _ENGINES_LOCK:
            return _ENGINES.setdefault(key, cls(source.base, options))

    def attach(self, agent_key: object, source: ModelSource) -> None:
        """Start or restart the server if it cannot run `source`, and load the adapter."""
        rank = round_lora_rank(source.adapter_rank) if source.adapter_rank else 0
        with self._lock:
            try:
                if self._lora_rank is None or rank > self._lora_rank:
                    self._restart_server(rank)
                super().attach(agent_key, source)
            finally:
                self._stop_server_if_unused()

    def detach(self, agent_key: object) -> None:
        """Unload the agent's adapter, and stop the server if no other agent uses it."""
        with self._lock:
            super().detach(agent_key)
            self._stop_server_if_unused()

    def _restart_server(self, lora_rank: int) -> None:
        self._server_stack.close()
        self._lora_rank = None
        options = {
            "max_model_len": -1,  # This selects the longest context that fits in the cache.
            **build_lora_options(lora_rank),
            **build_agent_memory_options(self._base_model, lora_rank, self._options, read_device_memory()),
            **self._options,
        }
        self._client = self._server_stack.enter_context(start_private_server(self._base_model, options, os.environ))
        self._lora_rank = lora_rank
        for agent_key, (adapter, _) in self._adapters.items():
            self._load_adapter(agent_key, adapter)

    def _stop_server_if_unused(self) -> None:
        if not self._adapters:
            self._server_stack.close()
            self._lora_rank = None
