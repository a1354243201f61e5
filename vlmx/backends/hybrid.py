"""Retrieve, then answer: a retriever finds a few windows, and a model sees only those."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from vlmx.backends.retriever.backend import Retriever, require_dense
from vlmx.core.errors import ItemError, UsageError, VideoError
from vlmx.core.protocols import Backend, BackendInfo, BenchmarkInfo, Planner
from vlmx.core.records import Clip, Outcome, Query
from vlmx.core.settings import Settings
from vlmx.core.tasks import Cell, Task, answers, items_of, prompter

_COARSE_S = 10.0  # between frames; ExtremeWhenBench's median event lasts 9 s


class Hybrid(Backend):
    """`fallback` scores the retriever's own interval when the model's reply does not parse."""

    def __init__(self, retriever: Retriever, vlm: Backend, *, fallback: bool = False) -> None:
        if isinstance(vlm, Retriever | Hybrid):
            raise UsageError("model.vlm must be a model that reads frames: a local one, vllm or openai.")
        self._retriever, self._vlm, self._fallback = retriever, vlm, fallback
        self._clips_at_once = 1
        self._turns = threading.Semaphore()

    def open(self, settings: Settings, benchmark: BenchmarkInfo, planner: Planner | None) -> BackendInfo:
        self._refuse_conflicts(settings, benchmark, planner)
        vlm = self._vlm.open(replace(settings, cache_mode="dense"), benchmark, None)
        if vlm.identity.get("preprocessing", {}).get("transport") == "url":  # before hours of indexing
            raise UsageError("model.vlm.transport=url sends whole videos, not windows. Use model.vlm.transport=frames.")
        if settings.control == "oracle_window":
            retriever = BackendInfo(notes=("control=oracle_window gives the windows, so the retriever is not used.",))
        else:
            retriever = self._retriever.open_for_search(settings, planner)
            retriever = replace(retriever, notes=self._notes(settings, benchmark))
        self._clips_at_once, self._turns = vlm.concurrent_clips, threading.Semaphore(vlm.concurrent_clips)
        return BackendInfo(
            identity={**vlm.identity, "retriever": dict(retriever.identity)},
            environment={**vlm.environment, **{f"retriever_{k}": v for k, v in retriever.environment.items()}},
            notes=(*retriever.notes, *vlm.notes),
            concurrent_clips=vlm.concurrent_clips,
            applies_control=vlm.applies_control,
        )

    def prefetch(self, clip: Clip) -> None:
        if clip.focus_s:  # otherwise the frames are not known until the search is done
            self._vlm.prefetch(clip)

    def answer(self, clip: Clip, queries: Sequence[Query]) -> Iterator[Outcome]:
        if clip.focus_s:
            yield from self._ask({clip: queries})
            return
        found = self._retriever.search(clip, [query.question for query in queries])
        searches = {query.item_id: (query, *self._retriever.moments(found, query.question)) for query in queries}
        work: dict[Clip, list[Query]] = defaultdict(list)  # questions with the same windows share their frames
        for query, _, moments in searches.values():
            work[replace(clip, focus_s=tuple(sorted({moment.window_s for moment in moments})))].append(query)
        for number, outcome in enumerate(self._ask(work)):
            query, curve, moments = searches[outcome.item_id]
            prediction = outcome.prediction
            if self._fallback and prediction is not None:
                prediction = replace(prediction, fallback_interval_s=moments[0].interval_s)
            searched = {"score_curve": curve.compact(), "moments_s": [list(moment.interval_s) for moment in moments]}
            outcome = replace(
                outcome,
                prediction=prediction,
                windows_s=tuple(moment.window_s for moment in moments),
                details={**outcome.details, **searched},
            )
            yield found.recorded_in(outcome, [query.question], is_charged=number == 0)

    def check_device(self) -> str | None:
        return " Also, ".join(filter(None, (self._vlm.check_device(), self._retriever.check_device()))) or None

    def close(self) -> None:
        try:
            self._vlm.close()
        finally:
            self._retriever.close()

    def _ask(self, work: Mapping[Clip, Sequence[Query]]) -> Iterator[Outcome]:
        """A failure on some windows costs only their questions, not the video's others."""
        asked = [query for queries in work.values() for query in queries]
        cell = Cell(self._vlm, prompter(asked), self._clips_at_once, self._turns)
        tasks = [[Task(cell, clip, items_of(clip, queries))] for clip, queries in work.items()]
        waiting = {query.item_id for query in asked}
        with closing(answers(self._vlm, [tasks])) as results:
            for task, result in results:
                if isinstance(result, Outcome):
                    outcomes = [result]
                elif isinstance(result, ItemError):
                    details = {"failed": "video" if isinstance(result, VideoError) else "item"}
                    outcomes = [Outcome(item_id=i.item_id, error=str(result), details=details) for i in task.items]
                else:
                    raise result
                yield from (outcome for outcome in outcomes if outcome.item_id in waiting)
                waiting -= {outcome.item_id for outcome in outcomes}

    def _refuse_conflicts(self, settings: Settings, benchmark: BenchmarkInfo, planner: Planner | None) -> None:
        require_dense(settings, "hybrid")
        if settings.control in ("blind", "random_reuse"):
            raise UsageError(f"control={settings.control} cannot apply to the hybrid. Run it on the model alone.")
        if self._fallback and benchmark.task == "choice":
            raise UsageError(f"model.fallback gives an interval, and {benchmark.name} asks for options. Leave it off.")
        if settings.control == "oracle_window" and (self._fallback or planner is not None):
            raise UsageError(
                "control=oracle_window skips the retriever, which model.fallback and planner settings need. "
                "Leave them out."
            )

    def _notes(self, settings: Settings, benchmark: BenchmarkInfo) -> tuple[str, ...]:
        shown_s = 2 * self._retriever.margin_s * self._retriever.top_k
        if benchmark.task == "choice" or settings.fps is not None or shown_s / settings.frame_count <= _COARSE_S:
            return ()
        return (
            f"frame_count={settings.frame_count} over windows of up to {shown_s:g} s in all is one frame every "
            f"{shown_s / settings.frame_count:.0f} s. Raise it, or lower model.retriever.margin_s.",
        )
