"""One run, from a benchmark and a backend to a finished folder."""

import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vlmx.core.errors import UsageError, VlmxError
from vlmx.core.protocols import Backend, BackendInfo, Benchmark, BenchmarkInfo, Planner
from vlmx.core.records import Item
from vlmx.core.selection import Selection
from vlmx.core.settings import Settings
from vlmx.runs import preflight
from vlmx.runs.clip_rows import Examiner
from vlmx.runs.folder import files as run_folder
from vlmx.runs.folder.describe import config_of, items_digest
from vlmx.runs.folder.environment import describe_environment
from vlmx.runs.folder.footage import footage_digest, require_same_videos
from vlmx.runs.folder.holdout import describe_manifest, record_use
from vlmx.runs.folder.record import (
    RunRecord,
    conflicts,
    describe_differences,
    flatten,
    result_settings,
    with_environment,
)
from vlmx.runs.folder.results_file import read_rows, write_rows
from vlmx.runs.folder.summary import tally_for
from vlmx.runs.loop import Recorder, RunOptions, work_through
from vlmx.runs.selection import select_unsharded, shard_of

logger = logging.getLogger(__name__)


def evaluate(
    benchmark: Benchmark,
    model: Backend,
    output_dir: str | Path,
    *,
    planner: Planner | None = None,
    settings: Settings | None = None,
    selection: Selection | None = None,
    options: RunOptions | None = None,
) -> run_folder.Run:
    """Run `model` on `benchmark`, or resume the run in `output_dir`. Raises `UsageError` on what cannot work."""
    settings, selection = settings or Settings(), selection or Selection()
    config = config_of(benchmark, model, planner, settings, selection)
    job = Job(benchmark, model, planner, settings, selection, options or RunOptions(), config)
    return job.run(Path(output_dir).expanduser())


@dataclass(frozen=True)
class Job:
    benchmark: Benchmark
    model: Backend
    planner: Planner | None
    settings: Settings
    selection: Selection
    options: RunOptions
    config: Mapping[str, Any]
    name: str | None = None
    sweep: Mapping[str, Any] | None = None

    def run(self, folder: Path) -> run_folder.Run:
        info, environment = self.benchmark.info(), describe_environment()
        preflight.require_fit(self.settings, info)
        if not (info.is_demo or self.options.allow_dirty):
            preflight.require_clean(environment)
        everything = self.benchmark.items()
        selected = select_unsharded(everything, self.selection, info.name)
        items = shard_of(selected, self.selection)
        preflight.require_gold(items, info)
        missing = preflight.items_without_video(items)
        if missing and not self.options.allow_missing:
            raise preflight.missing_videos_error(missing, self.benchmark)
        info = replace(
            info,
            full_item_count=info.full_item_count or len(everything),
            full_groups=info.full_groups or tuple(dict.fromkeys(item.group for item in everything)),
        )
        try:
            backend = self.model.open(self.settings, info, self.planner)
            config = {**self.config, "cache_mode": backend.cache_mode}
            record = self._new_record(info, backend, config, environment, selected, len(items))
            with run_folder.writing(folder):
                record = _begin_or_resume(folder, record, config, items)
                examiner = Examiner(self.benchmark, info, self.model, backend, self.settings, selected)
                self._fill(folder, record, examiner, items, missing)
        except OSError as error:
            raise VlmxError(
                f"The run in {folder} stopped on a disk error: {error}. Its finished rows are safe. "
                "Free some space or mend the disk, then resume it."
            ) from error
        finally:
            self.model.close()
        return run_folder.load_run(folder)

    def _new_record(
        self,
        info: BenchmarkInfo,
        backend: BackendInfo,
        config: Mapping[str, Any],
        environment: Mapping[str, Any],
        selected: Sequence[Item],
        n_planned: int,
    ) -> RunRecord:
        notes = list(backend.notes)
        if backend.uses_frame_count and info.published_frame_count not in (None, self.settings.frame_count):
            notes.append(
                f"Published {info.name} scores use frame_count={info.published_frame_count}; "
                f"this run uses {self.settings.frame_count}."
            )
        settings = result_settings(config) | flatten(backend.identity, "backend.")
        manifest = self.selection.manifest
        return RunRecord(
            run_id=uuid.uuid4().hex,
            name=self.name or info.name,
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            benchmark=info,
            cache_mode=backend.cache_mode,
            settings=json.loads(json.dumps(settings | {"items_digest": items_digest(selected)})),
            n_planned=n_planned,
            n_selected=len(selected),
            environment=json.loads(json.dumps({**environment, **backend.identity, **backend.environment})),
            footage_digest=footage_digest(selected),
            notes=tuple(notes),
            manifest=None if manifest is None else describe_manifest(manifest),
            sweep=self.sweep,
        )

    def _fill(
        self,
        folder: Path,
        record: RunRecord,
        examiner: Examiner,
        items: Sequence[Item],
        missing: Sequence[Item],
    ) -> None:
        results = folder / run_folder.RESULTS
        write_rows(results, read_rows(results, skip_damaged=True))  # drops a torn line before any is appended
        statuses = {row["item_id"]: row["status"] for row in read_rows(results)}
        failed = {item_id for item_id, status in statuses.items() if status == "error"}
        if statuses:
            logger.info("Resuming: %d of %d items are done.", len(statuses) - len(failed), len(items))
        for note in record.notes:
            logger.info("Note: %s", note)
        recorder = Recorder(
            examiner,
            [item for item in items if statuses.get(item.item_id) != "ok"],
            folder=folder,
            record=record,
            tally=tally_for(record, (row for row in read_rows(results) if row["status"] == "ok")),
            options=self.options,
            failed_before=failed | {item.item_id for item in missing},
        )
        try:
            work_through([recorder])
        finally:
            run_folder.write_results(folder, record, read_rows(results), recorder.stop_reason)
        if recorder.refusal is not None:
            raise recorder.refusal


def _begin_or_resume(folder: Path, wanted: RunRecord, config: Mapping[str, Any], items: Sequence[Item]) -> RunRecord:
    record = run_folder.read_record(folder)
    if record is None:
        run_folder.require_unused(folder)
        record = wanted
    elif differences := conflicts(record, wanted):
        if next(read_rows(folder / run_folder.RESULTS, skip_damaged=True), None) is not None:
            raise UsageError(
                f"{folder} holds a run with other settings: {describe_differences(differences)}. "
                "Resume it with its own settings, or choose another output_dir."
            )
        record = wanted  # it never got as far as a row, so nothing is lost
    else:
        require_same_videos(read_rows(folder / run_folder.RESULTS, skip_damaged=True), items, folder)
        record = with_environment(replace(record, footage_digest=wanted.footage_digest), wanted.environment)
    run_folder.write_start(folder, record, config)
    if record is wanted:
        record_use(record)
    return record
