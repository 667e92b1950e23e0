"""One copy of a base model's weights, shared by all agents that use the base model or one of its adapters."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from peft import PeftModel

from actors.backends.model_source import ModelSource, wrap_model_load_errors
from actors.backends.weights import load_weights

_POOLS_BY_BASE: weakref.WeakValueDictionary[object, AdapterPool] = weakref.WeakValueDictionary()


class AdapterPool:
    """A base model with switchable LoRA adapters, of which one is active at a time.

    An adapter is identified by the name that `load_adapter` returns. The name None selects the base model alone.
    """

    def __init__(self, source: ModelSource) -> None:
        self._base_model = load_weights(source._replace(adapter=None)).eval()
        self._peft_model: Any = None
        self._unused_names = (f"adapter{index}" for index in itertools.count())
        self._active_name: str | None = None
        self._lock = threading.RLock()

    @classmethod
    def get_or_load(cls, source: ModelSource) -> AdapterPool:
        """Return the pool of the base model of `source`, and load the base model if no agent holds it.

        An adapter that modifies the base weights gets a private pool.
        """
        if source.modifies_base_weights:
            return cls(source)
        return _POOLS_BY_BASE.get(source.base_identity) or _POOLS_BY_BASE.setdefault(source.base_identity, cls(source))

    def load_adapter(self, adapter: str) -> str:
        """Load and activate the adapter with the directory or Hub name `adapter`, and return its name in this pool."""
        with self._lock, wrap_model_load_errors(adapter):
            name = next(self._unused_names)
            if self._peft_model is None:
                self._peft_model = PeftModel.from_pretrained(
                    self._base_model, adapter, name, autocast_adapter_dtype=False
                )
            else:
                self._peft_model.load_adapter(adapter, name, autocast_adapter_dtype=False)
            self._activate_adapter(name)
        return name

    def unload_adapter(self, name: str | None) -> None:
        """Delete the adapter `name`, unless it is the last one: a PEFT model must have at least one."""
        if not name:
            return
        with self._lock:
            other_names = [other_name for other_name in self._peft_model.peft_config if other_name != name]
            if other_names:
                self._activate_adapter(other_names[0])
                self._peft_model.delete_adapter(name)

    def get_model(self, name: str | None) -> Any:
        """Return the model for the adapter `name`. Call it only inside `use_adapter(name)`."""
        return self._peft_model if name else self._base_model

    @contextlib.contextmanager
    def use_adapter(self, name: str | None) -> Iterator[None]:
        """Activate the adapter `name`, and block other threads from using the pool until the context exits."""
        with self._lock:
            if name != self._active_name:
                self._activate_adapter(name)
            yield

    def _activate_adapter(self, name: str | None) -> None:
        if name is None:
            self._peft_model.base_model.disable_adapter_layers()
        else:
            if self._active_name is None and self._peft_model.active_peft_config.peft_type == "LORA":
                self._peft_model.base_model.enable_adapter_layers()
            self._peft_model.set_adapter(name, inference_mode=True)
        self._active_name = name
