"""A run's metrics, kept up to date row by row without holding the rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from vlmx.core.protocols import BenchmarkInfo
from vlmx.core.records import Row
from vlmx.scoring.names import safe_names
from vlmx.scoring.row_values import RECALL_THRESHOLDS, averaged_values, item_metric, summed_values
from vlmx.scoring.speedup import SpeedTally
from vlmx.scoring.statistics import score_interval

Scope = tuple[str, ...]
"""() is the whole run, (group,) a group, and (tag, value) a further grouping."""

_SCORES = ("accuracy", "pair_accuracy", "miou", *(f"recall_at_{level}" for level in RECALL_THRESHOLDS))
_PER_ARM = (*_SCORES, "parse_failure_rate")
_PER_GROUP = (
    *(prefix + name for prefix in ("", "dense_") for name in _PER_ARM),
    *("agreement", "reuse_ratio_mean", "reuse_ratio_mean_raw", "effective_fresh_frames"),
)
_SCORE_PREFIXES = ("", "dense_", "official_", "chance_")
_MACRO_AVERAGED = frozenset(prefix + name for prefix in _SCORE_PREFIXES for name in _SCORES)
_KEPT_BY_GROUP = _MACRO_AVERAGED.union(_PER_GROUP)


class _Mean:
    __slots__ = ("count", "total")

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def value(self) -> float:
        return self.total / self.count


class Tally:
    """`is_timed` says that both arms' times were measured side by side, so that their ratio is a speed-up."""

    def __init__(self, benchmark: BenchmarkInfo, rows: Iterable[Row] = (), *, is_timed: bool = False) -> None:
        self._benchmark = benchmark
        self._means: dict[Scope, dict[str, _Mean]] = defaultdict(lambda: defaultdict(_Mean))
        self._sums: dict[str, float] = defaultdict(int, n_items=0, n_errors=0)
        self._units: dict[str, dict[str, dict[str, _Mean]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(_Mean))
        )
        self._with_intervals = {p + n for p in ("", "dense_") for n in (item_metric(benchmark), "pair_accuracy")}
        self._open_pairs: dict[str, list[dict[str, float]]] = defaultdict(list)
        self._speed = SpeedTally() if is_timed else None
        self._has_dense = self._has_windows = False
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        values = averaged_values(row, self._benchmark)
        values |= self._completed_pair(row, values)
        scopes: list[Scope] = [(row["group"],), *row.get("tags", {}).items()]
        for name, value in values.items():
            self._means[()][name].add(value)
        for scope in scopes:
            self._means[scope]["n_items"].add(1)
            for name in _KEPT_BY_GROUP.intersection(values):
                self._means[scope][name].add(values[name])
        stratum = row["group"] if self._benchmark.average == "macro" else ""
        for name in self._with_intervals.intersection(values):
            self._units[name][stratum][unit_of(row)].add(values[name])
        for name, value in summed_values(row, self._benchmark).items():
            self._sums[name] += value
        if self._speed is not None:
            self._speed.add(row)
        self._has_dense |= row["dense"] is not None
        self._has_windows |= bool(row.get("windows_s"))

    @property
    def groups(self) -> list[str]:
        return [scope[0] for scope in self._means if len(scope) == 1]

    @property
    def score_so_far(self) -> float | None:
        """The headline, without the work of `metrics`."""
        has_any = self._benchmark.headline in self._means[()]
        return self._overall(self._benchmark.headline) if has_any else None

    def strata(self, metric: str) -> list[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """Each unit's total score and item count, in the order of the rows, as `scoring.statistics` takes them."""
        return [
            (
                np.array([unit.total for unit in units.values()]),
                np.array([float(unit.count) for unit in units.values()]),
            )
            for units in self._units[metric].values()
        ]

    def metrics(self) -> dict[str, float | None]:
        overall = {name: self._overall(name) for name in self._means[()] if self._applies(name)}
        metrics: dict[str, float | None] = dict.fromkeys(_PER_GROUP)
        metrics |= overall
        for name in sorted(self._with_intervals.intersection(overall)):
            metrics[f"{name}_ci_low"], metrics[f"{name}_ci_high"] = score_interval(self.strata(name))
        headline = self._benchmark.headline
        if f"dense_{headline}" in overall:
            metrics[f"{headline}_difference"] = overall[headline] - overall[f"dense_{headline}"]
        if self._open_pairs:
            metrics["n_incomplete_pairs"] = len(self._open_pairs)
        metrics |= {"feature_cache_hits": 0, "feature_cache_misses": 0} | self._sums
        return metrics | (self._speed.metrics() if self._speed else {}) | self._group_metrics()

    def _completed_pair(self, row: Row, values: Mapping[str, float]) -> dict[str, float]:
        """A pair is scored with the row that completes it. Half a pair is neither right nor wrong."""
        if row.get("pair_id") is None or self._benchmark.task != "choice":
            return {}
        members = self._open_pairs[row["pair_id"]]
        members.append({prefix: values.get(f"{prefix}accuracy", 0.0) for prefix in _SCORE_PREFIXES})
        if len(members) < row.get("pair_size", 2):
            return {}
        del self._open_pairs[row["pair_id"]]
        prefixes = (p for p in _SCORE_PREFIXES if p != "official_" or self._benchmark.official_rule is not None)
        return {f"{prefix}pair_accuracy": float(np.prod([member[prefix] for member in members])) for prefix in prefixes}

    def _applies(self, name: str) -> bool:
        if name.startswith("dense_") or name == "agreement":
            return self._has_dense
        return self._has_windows or not name.startswith("window_recall")

    def _overall(self, name: str) -> float:
        if self._benchmark.average == "macro" and name in _MACRO_AVERAGED:
            by_group = (self._means[group,] for group in self.groups)
            return fmean(means[name].value for means in by_group if name in means)
        return self._means[()][name].value

    def _group_metrics(self) -> dict[str, float]:
        safe = safe_names({word for scope in self._means for word in scope})
        metrics: dict[str, float] = {}
        for scope in sorted(filter(None, self._means)):
            prefix, means = "/".join(["group", *(safe[word] for word in scope)]), self._means[scope]
            metrics[f"{prefix}/n_items"] = means["n_items"].count
            metrics |= {f"{prefix}/{n}": means[n].value for n in _PER_GROUP if n in means and self._applies(n)}
        return metrics


def unit_of(row: Row) -> str:
    """What is sampled independently: the pair if there is one, and otherwise the video."""
    return f"pair:{row['pair_id']}" if row.get("pair_id") is not None else f"video:{row['video_id']}"
