"""Scoring every sampled frame of a clip against some texts, and what a row says of that search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vlmx.backends.device import timed
from vlmx.backends.retriever.encoder import Text
from vlmx.backends.retriever.indexing import Indexer
from vlmx.backends.retriever.moments import Curve
from vlmx.backends.retriever.timeline import Timeline, timeline_of
from vlmx.core.records import Clip, Outcome, Timing
from vlmx.video.index import StaleIndex


@dataclass(frozen=True, kw_only=True)
class Search:
    timeline: Timeline
    texts: dict[str, Text]
    scores: dict[str, NDArray[np.float64]]
    """For each text, the cosine of each frame."""
    fresh_frames: int
    """The clip's samples that have an embedding of their own."""
    frames_embedded: int
    """Those that this search had to compute."""
    timing: Timing

    @property
    def skipped_share(self) -> float:
        return 1 - self.fresh_frames / len(self.timeline.positions)

    def curve(self, text: str) -> Curve:
        return Curve(self.timeline.starts_s, self.timeline.ends_s, self.scores[text])

    def warnings(self, texts: Sequence[str]) -> tuple[str, ...]:
        warnings = list(self.timeline.warnings)
        if any(self.texts[text].was_cut for text in texts):
            warnings.append("The query is longer than the retriever reads, so its end was cut.")
        return tuple(warnings)

    def recorded_in(self, outcome: Outcome, texts: Sequence[str], *, is_charged: bool) -> Outcome:
        """`outcome` with the facts of its search. The work is shared, so only one row of a clip is charged."""
        was_cut, prediction = any(self.texts[text].was_cut for text in texts), outcome.prediction
        if is_charged and prediction is not None:
            prediction = replace(prediction, timing_s=prediction.timing_s + self.timing)
        return replace(
            outcome,
            prediction=prediction,
            warnings=tuple(dict.fromkeys((*outcome.warnings, *self.warnings(texts)))),
            counts={**outcome.counts, "queries_cut": int(was_cut), "frames_indexed": is_charged * self.frames_embedded},
            means={**outcome.means, "frames_skipped_share": self.skipped_share},
            details={**outcome.details, "frames_searched": len(self.timeline.positions)},
        )


def search(indexer: Indexer, clip: Clip, fps: float, texts: Sequence[str]) -> Search:
    timing = Timing()
    try:
        return _search(indexer, clip, fps, texts, timing)
    except StaleIndex:  # the reader now gives an exact index
        return _search(indexer, clip, fps, texts, timing)


def _search(indexer: Indexer, clip: Clip, fps: float, texts: Sequence[str], timing: Timing) -> Search:
    with timed(timing, "decode"):
        index = indexer.reader.index(clip)
        timeline = timeline_of(index, clip, fps)
    encoded = {text: indexer.encoder.text(text, timing) for text in dict.fromkeys(texts)}
    directions = np.array([text.embedding for text in encoded.values()], dtype=np.float64)  # [texts, width]
    # Only the scores are kept, so memory hardly grows with the video's length.
    scores = np.empty((len(encoded), len(timeline.positions)))
    is_fresh, frames_embedded = np.zeros(len(timeline.positions), dtype=bool), 0
    for done in indexer.embedded(clip, index, timeline.parts, timing):
        slots = np.flatnonzero(np.isin(timeline.positions, done.part.positions))
        steps = np.searchsorted(done.part.positions, timeline.positions[slots])
        scores[:, slots] = (directions @ done.embeddings.T)[:, np.cumsum(done.is_fresh)[steps] - 1]
        is_fresh[slots] = done.is_fresh[steps]
        frames_embedded += 0 if done.was_stored else len(done.embeddings)
    is_fresh[0] = True  # a window's first frame rests on one embedding, even if that came from before it
    return Search(
        timeline=timeline,
        texts=encoded,
        scores=dict(zip(encoded, scores, strict=True)),
        fresh_frames=int(is_fresh.sum()),
        frames_embedded=frames_embedded,
        timing=timing,
    )
