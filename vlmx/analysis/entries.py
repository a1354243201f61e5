"""What `select` and `report` know of each run, read in one pass over its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from vlmx.analysis.answers import Arm, is_imported, read_arms
from vlmx.analysis.wording import coverage_text
from vlmx.core.declared import Effect
from vlmx.core.records import Row
from vlmx.core.values import TARGET, digest
from vlmx.runs.folder.files import Run
from vlmx.runs.folder.identity import Identity, aligned
from vlmx.scoring.spread import letter_counts, one_letter_warning

Role = Literal["policy", "dense", "control", "identity"]
RATE_KEYS = ("fps", "min_frames", "max_frames")
REDUCER_CLASS = f"reducer.{TARGET}"
_REDUCER_NAMES = {"vlmx.reuse.reducers.Evs": "EVS", "vlmx.reuse.reducers.RandomTokens": "random"}


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry:
    run: Run
    identity: Identity
    """With the defaults of the settings that only the other runs know."""
    predicted: Arm
    dense: Arm | None
    plans: str
    """A digest of the frames and the plan of every item, and of the reducer."""
    fresh_share_by_frame: tuple[float, ...]
    longest_stale_run: int | None
    frames_shown: float | None
    """The mean, which is below `frame_count` where clips are short."""
    outcomes: Mapping[str, Sequence[str]]
    """For grounding, the item ids by how they ended: found, localisation, search, parse or error."""
    letter_warning: str | None
    """From the rows, since an older summary has no count of the letters."""

    @property
    def control(self) -> str:
        return str(self.run.record.settings.get("control") or "none")

    @property
    def role(self) -> Role:
        if self.control != "none":
            return "control"
        mode = self.run.record.cache_mode
        return "dense" if mode == "dense" and not self.reducer else "identity" if mode == "identity" else "policy"

    @property
    def reducer(self) -> str | None:
        target = self.run.record.settings.get(REDUCER_CLASS)
        return None if target is None else _REDUCER_NAMES.get(target, target.rpartition(".")[2])

    @property
    def has_planner(self) -> bool:
        return self.run.record.cache_mode in ("default", "sparse", "pruned")

    @property
    def drops_tokens(self) -> bool:
        return self.run.record.cache_mode == "pruned" or self.reducer is not None

    @property
    def method(self) -> str:
        """Such as `pruned`, `EVS`, `reuse` or `dense`."""
        mode = self.run.record.cache_mode
        if self.reducer:
            return self.reducer + " after reuse" * self.has_planner
        return "reuse" if mode == "default" else mode

    @property
    def budget_key(self) -> str:
        return "reducer.keep_share" if self.reducer else "planner.fresh_share"

    @property
    def budget(self) -> float | None:
        """The share that the method was told to keep. What it kept may differ."""
        share = self.run.record.settings.get(self.budget_key) if self.reducer or self.has_planner else None
        return share if isinstance(share, int | float) else None

    @property
    def score(self) -> Score | None:
        return self._score("")

    @property
    def dense_score(self) -> Score | None:
        return self._score("dense_")

    @property
    def chance(self) -> float | None:
        return self.run.metrics.get(f"chance_{self.run.record.benchmark.headline}")

    @property
    def fresh_frames(self) -> float | None:
        """None where rows record no frames. Only a blind run truly sees none."""
        frames = self.run.metrics.get("effective_fresh_frames")
        return frames if frames or self.control == "blind" else None

    @property
    def frame_count(self) -> int | None:
        """None for a run sampled by rate."""
        settings = self.run.record.settings
        return settings.get("frame_count") if settings.get("fps") is None else None

    @property
    def sampling(self) -> str:
        """Such as `8 frames`, or `2 fps (4 to 512 frames)`. Runs that share it were shown the same frames."""
        fps, least, most = map(self.run.record.settings.get, RATE_KEYS)
        if fps is None:
            return f"{self.frame_count} frame{'s' * (self.frame_count != 1)}"
        bounds = f"{least} to {most}" if least and most else f"at least {least}" if least else f"at most {most}"
        return f"{fps:.10g} fps" + f" ({bounds} frames)" * bool(least or most)

    @property
    def fit(self) -> str:
        return str(self.run.record.settings.get("fit") or "letterbox")

    @property
    def is_holdout(self) -> bool:
        return (self.run.record.manifest or {}).get("role") == "holdout"

    @property
    def coverage(self) -> str:
        summary = self.run.summary
        return coverage_text(summary["coverage"]["label"], summary["stopped_early"], summary["n_errors"])

    @cached_property
    def items(self) -> str:
        """Equal for runs that hold the same items, in any order, and average them alike."""
        benchmark, answers = self.run.record.benchmark, self.predicted.answers
        asked = ((key, answers[key].asked, answers[key].window_s, answers[key].group) for key in sorted(answers))
        return digest([benchmark.name, benchmark.headline, benchmark.average, *asked])

    @cached_property
    def protocol(self) -> Identity:
        """The model and the way of asking: all settings but those of reuse, frame count, control and selection."""
        kept = self.identity.without(Effect.TUNED, Effect.PROBING, Effect.SELECTING)
        # An imported file does not name its model, so it is known to share one only with itself.
        origin = {"imported": self.run.record.name} if is_imported(self.run) else {}
        return replace(kept, settings={**kept.settings, **origin})

    def _score(self, prefix: str) -> Score | None:
        name, metrics = prefix + self.run.record.benchmark.headline, self.run.metrics
        if metrics.get(name) is None:
            return None
        return Score(metrics[name], metrics[f"{name}_ci_low"], metrics[f"{name}_ci_high"])


def read_entries(runs: Sequence[Run]) -> list[Entry]:
    """A run that was named twice, as by its own folder and its sweep's, counts once."""
    distinct = list({run.path.resolve(): run for run in runs}.values())
    return list(map(_read_entry, distinct, aligned([run.record.identity for run in distinct])))


def _read_entry(run: Run, identity: Identity) -> Entry:
    seen = _Seen()
    predicted, dense = read_arms(run, seen.watch(run.rows()))
    asked = run.record.settings.get("frame_count") if run.record.settings.get("fps") is None else None
    frames_shown = seen.frames / seen.answered if seen.frames else asked
    return Entry(
        run=run,
        identity=identity,
        predicted=predicted,
        dense=dense,
        plans=digest([run.record.cache_mode, *sorted(seen.plans), *_reduction(run)]),
        fresh_share_by_frame=tuple(total / seen.share_counts[frame] for frame, total in seen.share_sums.items()),
        longest_stale_run=seen.longest_stale_run,
        outcomes=dict(seen.outcomes),
        frames_shown=frames_shown,
        letter_warning=one_letter_warning(seen.letters),
    )


def _reduction(run: Run) -> list[object]:
    """Rows do not say which tokens a reducer kept, so only the same reducer and seed are known to keep the same."""
    settings = run.record.settings
    keys = sorted(key for key in settings if key.startswith("reducer."))
    return [(key, settings.get(key)) for key in (*keys, "seed")] if keys else []


@dataclass
class _Seen:
    plans: list[str] = field(default_factory=list)
    share_sums: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    share_counts: Counter[int] = field(default_factory=Counter)
    outcomes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    letters: Counter[str] = field(default_factory=Counter)
    longest_stale_run: int | None = None
    frames: int = 0
    answered: int = 0

    def watch(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            plan, reply = row["plan"], row["prediction"]
            shown = [row["item_id"], row["frame_times_s"], plan and plan["fresh_bits"], row["reuse_ratio_mean"]]
            self.plans.append(digest([shown]))
            self.letters.update(letter_counts(row))
            if reply is not None:
                self.frames += len(row["frame_times_s"])
                self.answered += 1
            if plan is not None:
                self.longest_stale_run = max(self.longest_stale_run or 0, plan["longest_stale_run"])
                for frame, share in enumerate(plan["fresh_share_by_frame"]):
                    self.share_sums[frame] += share
                    self.share_counts[frame] += 1
            if row["answer_interval_s"]:
                self.outcomes["error" if reply is None else reply["failure"] or "found"].append(row["item_id"])
            yield row
