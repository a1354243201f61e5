"""`check`: verify a run's videos and device, and estimate its time, without writing a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from vlmx.backends.clips import ClipReader
from vlmx.cli.config import build_job
from vlmx.cli.terminal import plain
from vlmx.core.checks import require_range
from vlmx.core.errors import ItemError, VideoError
from vlmx.core.records import Clip, Item
from vlmx.runs import preflight
from vlmx.runs.clip_rows import Examiner, clips_of
from vlmx.runs.evaluate import Job
from vlmx.runs.selection import select_items
from vlmx.runs.tools.estimate import estimate_seconds
from vlmx.store.disk import Store
from vlmx.video.sampler import Sampler

_PROBE_PX = 64


def main(*, sample_clips: int, **config: Any) -> int:
    require_range("sample_clips", sample_clips, 0)
    job, _ = build_job(config)
    info = job.benchmark.info()
    preflight.require_fit(job.settings, info)
    items = select_items(job.benchmark.items(), job.selection, info.name)
    preflight.require_gold(items, info)
    clips = clips_of(items, job.settings)
    print(f"{info.name}: {len(items)} items on {len(clips)} clips.")
    durations_s = _check_videos(job, clips)
    print(f"Videos: {len(durations_s)} of {len(clips)} clips can be read.")
    if sample_clips:
        readable = [clips[clip] for clip in sorted(durations_s, key=durations_s.__getitem__)]
        if not _check_model(job, readable, sample_clips):
            return 1
    return int(len(durations_s) < len(clips))


def _check_videos(job: Job, clips: Mapping[Clip, Sequence[Item]]) -> dict[Clip, float]:
    """Print every fault, and give the durations of the clips that decode. The indexes are kept for the run."""
    reader = ClipReader(Store.for_run(job.settings), job.settings.decode_timeout_s)
    durations_s, said = {}, set()
    try:
        for clip, items in tqdm(clips.items(), unit="clip", leave=False, disable=None):
            remedy, findings = job.benchmark.missing_video_remedy(items[0]), []
            try:
                if not clip.path.exists():
                    findings.append(f"missing: {clip.path}. {remedy}")
                else:
                    sample = reader.read(reader.locate(clip, Sampler(1, "uniform", _PROBE_PX)))
                    preflight.require_expected_duration(items[0], sample.duration_s)
                    durations_s[clip] = sample.duration_s
                    findings += [f"flagged: {clip.path}: {warning}" for warning in sample.warnings]
            except VideoError as error:
                findings.append(f"unreadable: {error} {remedy}")
            for finding in findings:
                if finding not in said:
                    said.add(finding)
                    tqdm.write(f"  {plain(finding)}")
    finally:
        reader.close()
    return durations_s


def _check_model(job: Job, clips: Sequence[Sequence[Item]], sample_clips: int) -> bool:
    if not clips:
        print("Model: not tried, as there is no video to try it on.")
        return False
    try:
        # With the store on, whatever it happened to hold would shorten the estimate.
        backend = job.model.open(replace(job.settings, feature_replay=False), job.benchmark.info(), job.planner)
        print(f"Device: {job.model.check_device() or 'this backend has none here to test.'}")
        items = [item for members in clips for item in members]
        examiner = Examiner(job.benchmark, job.benchmark.info(), job.model, backend, job.settings, items)
        seconds = estimate_seconds(examiner, clips, sample_clips)
    except ItemError as error:
        print(f"Model: {plain(error)}")
        return False
    finally:
        job.model.close()
    overlap = (
        f", less if the server takes {backend.concurrent_clips} clips at once" if backend.concurrent_clips > 1 else ""
    )
    timed_count = min(sample_clips, len(clips))
    print(f"Time: about {_duration(seconds)} from an empty store, judging by {timed_count} of the clips{overlap}.")
    return True


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
