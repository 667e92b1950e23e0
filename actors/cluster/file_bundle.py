"""Transfers the user's agent files and model directories to nodes that do not share this machine's disk."""

import atexit
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field

from actors.agents.spec import parse_agent_spec
from actors.errors import ClusterError
from speedrun.infra.user_files import find_user_file, list_sibling_modules

MAX_BUNDLE_BYTES = 2**31


class FileBundle(Struct):
    """The files to which the agent, opponent and prompt names of one job refer.

    Attributes:
        id: A random identifier, by which a worker recognizes a bundle that it has already unpacked.
        contents_by_path: The content of each file, keyed by its absolute path on the driver's machine.
        paths_by_name: The absolute path of the file or directory to which each bundled name refers.
    """

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    contents_by_path: dict[str, bytes] = {}
    paths_by_name: dict[str, str] = {}

    def add_referenced_files(self, name: str) -> None:
        """Add the files that `name` refers to: a model's directory, or a Python file and its sibling modules.

        Any other name, such as that of a Hub model or an installed module, adds nothing and must resolve on the nodes.

        Raises:
            AgentError: `name` refers to a Python file that does not exist.
            ClusterError: The bundle would exceed `MAX_BUNDLE_BYTES`.
        """
        if name in self.paths_by_name:
            return
        spec = parse_agent_spec(name)
        if spec.is_local_model:
            model_directory = Path(spec.model).expanduser().absolute()
            if model_directory.is_dir():
                model_directory = model_directory.resolve()
                visible_files = [path for path in model_directory.glob("[!.]*") if path.is_file()]
                self._add_files(name, model_directory, visible_files)
        elif spec.file_path is not None:
            file_path = find_user_file(spec.file_path)
            self._add_files(name, file_path, {file_path, *list_sibling_modules(file_path)})

    def unpack(self) -> dict[str, str]:
        """Write the files to a temporary directory that is deleted when this process exits.

        Returns:
            For each bundled name, the equivalent name that refers to the unpacked copy.
        """
        root_directory = tempfile.mkdtemp(prefix="speedrun-")
        atexit.register(shutil.rmtree, root_directory, ignore_errors=True)
        for original_path, content in self.contents_by_path.items():
            local_path = Path(root_directory + original_path)
            local_path.parent.mkdir(parents=True, exist_ok=True)
            local_path.write_bytes(content)
        return {
            name: parse_agent_spec(name).replace_path(root_directory + original_path)
            for name, original_path in self.paths_by_name.items()
        }

    def _add_files(self, name: str, referenced_path: Path, file_paths: Iterable[Path]) -> None:
        new_paths = [path for path in file_paths if str(path) not in self.contents_by_path]
        total_bytes = sum(map(len, self.contents_by_path.values())) + sum(path.stat().st_size for path in new_paths)
        if total_bytes > MAX_BUNDLE_BYTES:
            raise ClusterError(
                f"with {name}, {total_bytes:,} bytes would be sent to the cluster, but the limit is "
                f"{MAX_BUNDLE_BYTES / 2**30:g} GiB. Upload models to the Hugging Face Hub, and use their Hub names"
            )
        self.contents_by_path |= {str(path): path.read_bytes() for path in new_paths}
        self.paths_by_name[name] = str(referenced_path)
