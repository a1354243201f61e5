"""Reading manifests: frozen lists of item ids, in TOML."""

import logging
import re
import tomllib
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from vlmx.benchmarks.published.benchmark import PUBLISHED_NAMES
from vlmx.benchmarks.tables.cells import clean_text
from vlmx.benchmarks.tables.text_files import read_text
from vlmx.core.checks import suggestion
from vlmx.core.errors import UsageError
from vlmx.core.selection import Manifest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 32_000_000
_KEYS = {"format_version", "benchmark", "role", "item_ids", "description", "source"}

Role = Literal["dev", "holdout"]
ROLES: tuple[Role, ...] = ("dev", "holdout")


def shipped_manifests() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(Path(str(files("vlmx.manifests") / "__init__.py")).parent.glob("*.toml"))
    }


def load_manifest(name_or_path: str) -> Manifest:
    """A manifest by its path, or by the name of one that ships with vlmx."""
    path = _locate(str(name_or_path))
    try:
        document = tomllib.loads(read_text(path, MAX_MANIFEST_BYTES).replace("\xa0", " "))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Text needs plain quotes, as in ["007", "008"].'
        ) from error
    fields = {key.lower(): value for key, value in document.items()}
    if (version := fields.get("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise UsageError(f"{path} has format_version {version!r}, and this vlmx reads {FORMAT_VERSION}. Upgrade vlmx.")
    for key in fields.keys() - _KEYS:
        if hint := suggestion(key, _KEYS - fields.keys()):
            logger.warning("%s: the key %s is not used.%s", path, key, hint)
    benchmark = fields.get("benchmark")
    if not isinstance(benchmark, str) or not benchmark.strip():
        raise UsageError(f'{path} names no benchmark. Add a line such as: benchmark = "tomato"')
    benchmark = clean_text(benchmark)
    return Manifest(
        name=path.stem,
        benchmark=benchmark.lower() if benchmark.lower() in (*PUBLISHED_NAMES, "custom") else benchmark,
        item_ids=_item_ids(path, fields.get("item_ids")),
        role=_role(path, fields.get("role")),
    )


def _locate(name_or_path: str) -> Path:
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    shipped = shipped_manifests()
    name = path.name.removesuffix(".toml")
    if name in shipped and path.parent in (Path(), Path("manifests")):
        return shipped[name]
    raise UsageError(
        f"manifest={name_or_path} is neither a file nor a shipped manifest.{suggestion(name, shipped)} "
        f"Give a path, or one of: {', '.join(shipped)}."
    )


def _item_ids(path: Path, listed: Any) -> tuple[str, ...]:
    if not isinstance(listed, list) or not listed:
        raise UsageError(f'{path} lists no items. Add them as: item_ids = ["first id", "second id"]')
    for number, value in enumerate(listed, 1):
        if type(value) not in (str, int) or not str(value).strip():
            raise UsageError(f"{path}: entry {number} of item_ids, {value!r}, is not an id. Write ids as quoted text.")
    item_ids = tuple(clean_text(str(value)) for value in listed)
    repeated = [item_id for item_id, count in Counter(item_ids).items() if count > 1]
    if repeated:
        raise UsageError(f"{path} lists {repeated[0]} more than once. Keep one of each id.")
    return item_ids


def _role(path: Path, stated: Any) -> Role | None:
    # VLMaxxing's manifests state their role only in their names.
    words = re.split(r"[^a-z]+", path.stem.lower()) if stated is None else [str(stated).strip().lower()]
    roles = [role for role in ROLES if role in words]
    if stated is not None and not roles:
        raise UsageError(f'{path} has role = "{stated}". Write "dev" or "holdout", or leave it out.')
    return roles[0] if len(roles) == 1 else None
