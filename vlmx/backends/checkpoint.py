"""Finding a model's files and naming its weights, without loading them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmx.core.errors import UsageError
from vlmx.store.disk import Store
from vlmx.store.fingerprint import fingerprint

_READ_ONCE = (".json", ".jsonl", ".jinja", ".txt", ".md", ".log", ".csv", ".yaml")


@dataclass(frozen=True)
class Watch:
    """Files as they stood before they were named. Loaded weights may be mapped from them, and change with them."""

    states: tuple[tuple[Path, tuple[int, ...] | None], ...] = ()

    @classmethod
    def over(cls, *paths: Path) -> "Watch":
        files = (file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]))
        return cls(tuple((file, _state(file)) for file in files if file.is_file() and not file.name.startswith(".")))

    def require_unchanged(self, *, is_loaded: bool = True) -> None:
        """Call it after the work and before its result is kept. Once a model is loaded, only its weights matter."""
        for path, state in self.states:
            if not (is_loaded and path.suffix in _READ_ONCE) and _state(path) != state:
                raise UsageError(
                    f"{path} changed during the run, so the model is no longer the one recorded. Nothing computed "
                    "since was kept. Put the file back and resume, or run the new weights in another output_dir."
                )


def _state(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Checkpoint:
    source: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    """The hub's commit, or a digest of the folder's content."""
    is_folder: bool
    watch: Watch = Watch()

    @property
    def hub_revision(self) -> str | None:
        return None if self.is_folder else self.revision

    def read(self, filename: str) -> str | None:
        """One of the small files beside the weights, or None if the model has no such file."""
        path = Path(self.source, filename) if self.is_folder else _hub_file(self.source, filename, self.revision)
        return path.read_text(encoding="utf-8") if path is not None and path.is_file() else None

    def config(self) -> dict[str, Any]:
        try:
            config: dict[str, Any] = json.loads(self.read("config.json") or "")
        except ValueError:
            raise UsageError(
                f"model.name={self.source} has no readable config.json. Give a model saved by transformers."
            ) from None
        return config


def find_checkpoint(name: str, revision: str | None, store: Store) -> Checkpoint:
    """A folder, or a hub model. One that is already downloaded keeps its commit, so that reruns stay comparable."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise UsageError(f"model.revision applies to hub models, and {name} is a folder. Leave it out.")
        watch = Watch.over(folder := folder.resolve())
        return Checkpoint(str(folder), fingerprint(folder, store), is_folder=True, watch=watch)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
        raise UsageError(f"model.name={name} is not a folder. Give a model's folder, or a hub id such as owner/model.")
    config = _hub_file(name, "config.json", revision)
    if config is None:
        raise UsageError(f"model.name={name} has no config.json on the hub. Give a model saved by transformers.")
    return Checkpoint(name, config.parent.name, is_folder=False)


def _hub_file(repo_id: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        cached = try_to_load_from_cache(repo_id, filename, revision=revision)
        if cached is not None:  # a path, or the hub's record that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo_id, filename, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"model.name={repo_id} is no folder, and the hub did not serve it ({cause}). Check the name and the "
            "network, run `hf auth login` if the model is gated, or give the folder of a downloaded copy."
        ) from None
