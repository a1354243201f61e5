"""`run.json`: what a run set out to do. With the rows, it is all that the summary is made from."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from vlmx.core.errors import UsageError
from vlmx.core.protocols import BenchmarkInfo

FORMAT_VERSION = 1

# Keys that say where, or how fast, but cannot change a row. Each also covers the keys below it.
_OPERATIONAL = (
    *("output_dir", "chunk_size", "stop_file", "max_error_streak", "decode_timeout_s", "logger", "data_dir"),
    *("allow_dirty", "allow_missing", "allow_holdout_sweep"),
    *("benchmark.source", "benchmark.revision"),  # where `fetch` gets the data
    *("feature_replay", "feature_cache_dir", "feature_cache_max_gb"),
)
# The same within a benchmark or model. The items' digest and the backend's identity cover what these lead to.
_OPERATIONAL_LEAVES = (
    *("path", "data_dir", "video_dir", "video_dirs"),
    *("device", "base_url", "api_key_env", "concurrency", "timeout_s", "retries"),
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    run_id: str
    name: str
    started_at: str
    benchmark: BenchmarkInfo
    cache_mode: str
    settings: Mapping[str, Any]
    """Flat: everything that can change a row. A resume or a merge must match it."""
    n_planned: int
    n_selected: int
    """Over all the shards."""
    environment: Mapping[str, Any]
    footage_digest: str | None = None
    """Of the sizes of all the shards' videos, for `merge`."""
    notes: tuple[str, ...] = ()
    manifest: Mapping[str, Any] | None = None
    sweep: Mapping[str, Any] | None = None
    later_environments: tuple[Mapping[str, Any], ...] = ()
    """Those of resumes and merged shards, where they differ from the first."""

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], source: object) -> "RunRecord":
        values = dict(saved)
        if (version := values.pop("format_version")) > FORMAT_VERSION:
            raise UsageError(f"{source} has format version {version}, which is newer than this vlmx. Upgrade vlmx.")
        benchmark = values["benchmark"] | {"full_groups": tuple(values["benchmark"]["full_groups"])}
        sequences = {name: tuple(values[name]) for name in ("notes", "later_environments")}
        values |= sequences | {"benchmark": BenchmarkInfo(**benchmark)}
        return cls(**values)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def result_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config that can change a row, flattened."""

    def is_operational(key: str) -> bool:
        first = key.partition(".")[0]
        return (
            first in _OPERATIONAL
            or key in _OPERATIONAL
            or (first in ("benchmark", "model") and key.split(".")[-1] in _OPERATIONAL_LEAVES)
        )

    return {key: value for key, value in flatten(config).items() if not is_operational(key)}


def differing_settings(
    first: Mapping[str, Any], second: Mapping[str, Any], ignoring: Iterable[str] = ()
) -> dict[str, tuple[Any, Any]]:
    keys = [key for key in dict.fromkeys([*first, *second]) if key not in set(ignoring)]
    return {key: (first.get(key), second.get(key)) for key in keys if first.get(key) != second.get(key)}


def conflicts(first: RunRecord, second: RunRecord, ignoring: Iterable[str] = ()) -> dict[str, tuple[Any, Any]]:
    """What keeps two records from being one run. A path may be spelled otherwise where a digest vouches for it."""
    vouched = ["manifest", *(["model.name"] if "backend.model_revision" in first.settings else [])]
    return differing_settings(first.settings, second.settings, [*vouched, *ignoring])


def with_environment(record: RunRecord, environment: Mapping[str, Any]) -> RunRecord:
    """Note that some rows come from this environment, if it is a new one."""
    if environment in (record.environment, *record.later_environments):
        return record
    changed = differing_settings(flatten(record.environment), flatten(environment))
    note = f"Some rows come from another environment: {describe_differences(changed)}."
    return replace(record, notes=(*record.notes, note), later_environments=(*record.later_environments, environment))


def describe_differences(differences: Mapping[str, tuple[Any, Any]]) -> str:
    return "; ".join(
        "the items, or their questions or answers" if key == "items_digest" else f"{key} ({old} against {new})"
        for key, (old, new) in differences.items()
    )
