"""A run's config, as the objects that carry it out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlmx.benchmarks.slices.manifests import load_manifest
from vlmx.cli.hydra_errors import explain
from vlmx.cli.typed import call_checked, checked
from vlmx.core.errors import UsageError
from vlmx.core.protocols import Backend, Benchmark, Planner
from vlmx.core.selection import Selection
from vlmx.core.settings import Settings
from vlmx.reuse.planner import BlockPlanner
from vlmx.runs.evaluate import Job
from vlmx.runs.loop import RunOptions
from vlmx.tracking.mlflow_logger import MlflowLogger
from vlmx.tracking.mlflow_store import without_secrets


@dataclass(frozen=True, kw_only=True)
class _Shard:
    index: int
    count: int


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The keys of `conf/run.yaml` that are neither `Settings` nor `RunOptions`."""

    benchmark: Benchmark
    model: Backend
    planner: Planner
    logger: MlflowLogger | None
    data_dir: Path
    manifest: str | None
    groups: tuple[str, ...] | None
    per_group: int | None
    limit: int | None
    shard: dict[str, Any]
    output_dir: Path
    allow_holdout_sweep: bool


def resolved(config: DictConfig) -> dict[str, Any]:
    try:
        values: dict[str, Any] = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    except OmegaConfBaseException as error:
        raise UsageError(explain(error)) from None
    return values


def for_the_record(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config as it is saved and logged."""

    def safe(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return for_the_record(value)
        return without_secrets(f"{key}={value}").removeprefix(f"{key}=") if isinstance(value, str) else value

    return {key: safe(key, value) for key, value in values.items()}


def build_logger(config: DictConfig) -> MlflowLogger | None:
    """Apart from the rest, so that a job whose other settings are refused can be marked as failed."""
    logger: MlflowLogger | None = checked(
        "logger", config.get("logger") and resolved(config.logger), MlflowLogger | None
    )
    return logger


def build_job(values: Mapping[str, Any]) -> tuple[Job, RunConfig]:
    rest = dict(values)
    settings, options = (
        {field.name: rest.pop(field.name) for field in fields(kind) if field.name in rest}
        for kind in (Settings, RunOptions)
    )
    run = call_checked(RunConfig, rest)
    shard = call_checked(_Shard, run.shard, "shard.")
    job = Job(
        benchmark=run.benchmark,
        model=run.model,
        planner=None if run.planner == BlockPlanner() else run.planner,
        settings=call_checked(Settings, settings),
        selection=Selection(
            manifest=None if run.manifest is None else load_manifest(run.manifest),
            groups=run.groups,
            per_group=run.per_group,
            limit=run.limit,
            shard_index=shard.index,
            shard_count=shard.count,
        ),
        options=call_checked(RunOptions, options),
        config=for_the_record(values),
    )
    return job, run
