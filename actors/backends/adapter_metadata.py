"""An adapter's `speedrun.json`: the options that it was trained with, which are its defaults at inference."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from actors.backends.config import BUILT_IN_PROMPTS, SamplingConfig
from actors.errors import ModelError

METADATA_FILE = "speedrun.json"


class AdapterMetadata(Struct, frozen=True):
    """The contents of `speedrun.json`. The defaults apply to a model that has no such file.

    Attributes:
        prompt: The name of the training prompt: a built-in prompt, or a user's function.
        thinking: Whether the chat template's reasoning was enabled during training.
    """

    prompt: str = "full"
    thinking: bool = False

    @classmethod
    def read(cls, path: Path | None) -> AdapterMetadata:
        """Return the contents of the file at `path`, or the defaults if `path` is None."""
        return msgspec.json.decode(path.read_bytes(), type=cls) if path else cls()

    def write(self, directory: Path) -> None:
        """Write `speedrun.json` into `directory`."""
        (directory / METADATA_FILE).write_bytes(msgspec.json.encode(self))

    def merge_options(self, options: Mapping[str, object]) -> SamplingConfig:
        """Return the configuration in which the user's `options` override this metadata.

        Raises:
            ModelError: The training prompt is a user's function and `options` has no prompt. A model's files are
                untrusted, so a name in them is never imported.
            AgentError: An option is unknown or invalid.
        """
        if "prompt" not in options and self.prompt not in BUILT_IN_PROMPTS:
            raise ModelError(
                f"the adapter was trained on the prompt {self.prompt}, which is never imported automatically; "
                "pass it with --prompt"
            )
        SamplingConfig.from_options(options).validate_for_local_model()
        return SamplingConfig.from_options({"prompt": self.prompt, "thinking": self.thinking, **options})
