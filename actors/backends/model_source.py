"""Resolves a Hub name or a directory to a full model, or to a LoRA adapter and its base model."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoTokenizer

from actors.backends.adapter_metadata import METADATA_FILE, AdapterMetadata
from actors.backends.chat_template import ChatFormat
from actors.errors import ModelError
from actors.protocol.messages import AgentDetails
from replay.training.reply_decoder import list_token_ids

HEAD_FILE = "opponent_head.safetensors"
_MAX_REASON_LENGTH = 400
# A process hashes a larger file only once. A small one can be rewritten within the resolution of its timestamp.
_MIN_CACHED_FILE_BYTES = 2**26


@contextlib.contextmanager
def wrap_model_load_errors(model_name: str) -> Iterator[None]:
    """Convert an `OSError` or a `ValueError` to a one-line `ModelError` that names the model."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        raise ModelError(f"cannot load the model {model_name}: {reason}") from error


class ModelSource(NamedTuple):
    """The location and the identity of a model's files.

    Attributes:
        base: The Hub name or directory of the full model, or of the adapter's base model.
        adapter: The Hub name or directory of the adapter, or None for a full model.
        adapter_rank: The adapter's LoRA rank, or None.
        details: What the log records: "revision", and for an adapter also "base" and "base_revision".
        metadata: The options that the adapter was trained with.
        head_path: The weights of the adapter's opponent head, or None.
        modifies_base_weights: Whether loading the adapter changes the base model, which then cannot be shared.
        supports_vllm: Whether the adapter, if there is one, consists only of LoRA matrices, as vLLM requires.
    """

    base: str
    adapter: str | None
    adapter_rank: int | None
    details: AgentDetails
    metadata: AdapterMetadata
    head_path: Path | None = None
    modifies_base_weights: bool = False
    supports_vllm: bool = True

    @classmethod
    def resolve(cls, name: str) -> Self:
        """Locate the model or adapter `name`, a Hub name or a directory, without loading its weights.

        Raises:
            ModelError: `name` is neither a model nor an adapter, or its configuration cannot be read.
        """
        if name.startswith(("/", ".", "~")):
            name = str(Path(name).expanduser())
            if not Path(name).is_dir():
                raise ModelError(f"the model directory {name} does not exist")
        with wrap_model_load_errors(name):
            if config_path := _find_file(name, "config.json"):
                return cls(name, None, None, {"revision": _compute_revision(name, config_path)}, AdapterMetadata())
            config_path = _find_file(name, "adapter_config.json")
            if config_path is None:
                raise ModelError(f"cannot load the model {name}: found neither config.json nor adapter_config.json")
            adapter_config = json.loads(config_path.read_bytes())
            metadata = AdapterMetadata.read(_find_file(name, METADATA_FILE))
            head_path = _find_file(name, HEAD_FILE)
        base_name = adapter_config.get("base_model_name_or_path")
        if not base_name:
            raise ModelError(f"the adapter {name} has no base_model_name_or_path in its adapter_config.json")
        base_source = cls.resolve(base_name)
        return cls(
            base=base_source.base,
            adapter=name,
            adapter_rank=adapter_config.get("r"),
            details={
                "revision": _compute_revision(name, config_path),
                "base": base_source.base,
                "base_revision": base_source.revision,
            },
            metadata=metadata,
            head_path=head_path,
            modifies_base_weights=not _is_plain_lora(adapter_config),
            supports_vllm=_is_plain_lora(adapter_config)
            and not any(map(adapter_config.get, ("use_dora", "modules_to_save", "lora_bias"))),
        )

    @property
    def revision(self) -> str:
        """The Hub commit or the hash of the weights: those of the adapter, if there is one."""
        return str(self.details["revision"])

    @property
    def base_identity(self) -> tuple[str, object]:
        """The name and revision of the base model. Sources with equal values can share its weights."""
        return self.base, self.details.get("base_revision", self.revision)

    @property
    def tokenizer_source(self) -> str:
        """The adapter if it has its own tokenizer, and otherwise the base model."""
        return self.adapter if self.adapter and _find_file(self.adapter, "tokenizer_config.json") else self.base

    def load_tokenizer(self) -> Any:
        """Load the Transformers tokenizer, without running code from the model's repository."""
        with wrap_model_load_errors(self.base):
            return AutoTokenizer.from_pretrained(self.tokenizer_source, trust_remote_code=False)

    def load_chat_format(self, tokenizer: Any, thinking: bool) -> ChatFormat:
        """Return the chat format of `tokenizer`, with the stop tokens that the base model declares."""
        with wrap_model_load_errors(self.base):
            # The file is read as JSON, because vLLM supports architectures whose config class Transformers lacks.
            paths = filter(None, (_find_file(self.base, name) for name in ("generation_config.json", "config.json")))
            config = json.loads(next(paths).read_bytes())
        eos_token_id = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
        return ChatFormat(tokenizer, thinking, list_token_ids(eos_token_id))


def _find_file(model_name: str, file_name: str) -> Path | None:
    """Return the local path of a model's file, downloaded from the Hub if necessary, or None if it does not exist."""
    if Path(model_name).is_dir():
        path = Path(model_name, file_name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model_name, file_name))
    except EntryNotFoundError:
        return None


def _compute_revision(model_name: str, config_path: Path) -> str:
    """Return the Hub commit of a model, or a hash of its weights if it is a directory."""
    if not Path(model_name).is_dir():
        return config_path.parent.name  # The Hub cache names a snapshot's directory after its commit.
    with ThreadPoolExecutor() as executor:  # A large model has many gigabytes in several files.
        file_digests = executor.map(_hash_weights, sorted(Path(model_name).glob("*.safetensors")))
    return f"sha256:{hashlib.sha256(b''.join(file_digests)).hexdigest()[:32]}"


def _hash_weights(path: Path) -> bytes:
    status = path.stat()
    if status.st_size < _MIN_CACHED_FILE_BYTES:
        return _hash_file(path)
    return _hash_large_file(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@functools.cache
def _hash_large_file(path: Path, _file_version: tuple[int, int, int]) -> bytes:
    return _hash_file(path)


def _is_plain_lora(adapter_config: Mapping[str, object]) -> bool:
    """Return whether loading the adapter leaves the base model's layers and weights unchanged."""
    return (
        adapter_config.get("peft_type") == "LORA"
        and adapter_config.get("bias", "none") == "none"
        and adapter_config.get("init_lora_weights", True) in (True, False, "gaussian")
        and not adapter_config.get("layer_replication")
    )
