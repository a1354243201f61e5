"""A config for a run that was started from Python, and digests of what it covers."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from vlmx.core.protocols import Backend, Benchmark, Planner
from vlmx.core.records import Item
from vlmx.core.selection import Selection
from vlmx.core.settings import Settings


def config_of(
    benchmark: Benchmark, model: Backend, planner: Planner | None, settings: Settings, selection: Selection
) -> dict[str, Any]:
    """The keys that the command line would have given."""
    config: dict[str, Any] = _plain(
        {
            "benchmark": benchmark,
            "model": model,
            "planner": planner,
            **asdict(settings),
            "manifest": selection.manifest and selection.manifest.name,
            **{name: getattr(selection, name) for name in ("groups", "per_group", "limit")},
            "shard": {"index": selection.shard_index, "count": selection.shard_count},
        }
    )
    return config


def items_digest(items: Sequence[Item]) -> str:
    """Changes with the items' order, words or answers, but not with where their videos are kept."""
    asked = attrgetter("item_id", "group", "question", "options", "answer_index", "interval_s", "pair_id")
    shown = attrgetter("path.name", "start_s", "end_s")
    return digest((asked(item), shown(item.clip)) for item in items)


def digest(values: Iterable[Any]) -> str:
    running = hashlib.sha256()
    for value in values:
        running.update(json.dumps(value).encode())
    return running.hexdigest()[:16]


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    described = {"_target_": f"{type(value).__module__}.{type(value).__qualname__}"}
    if isinstance(value, Benchmark | Backend | Planner) or hasattr(value, "__dataclass_fields__"):
        # Constructors keep their arguments under the same names, with or without an underscore.
        for name in inspect.signature(type(value)).parameters:
            described[name] = _plain(getattr(value, f"_{name}", getattr(value, name, None)))
    return described
