"""A timed run's seconds, and its speed-up over the dense arm timed beside it."""

from collections import defaultdict

from vlmx.core.records import Row


class SpeedTally:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._drops_tokens = False

    def add(self, row: Row) -> None:
        if row["prediction"] is None:
            return
        seconds, own = self._seconds, row["prediction"]["timing_s"]
        dense = row["dense"]["timing_s"] if row["dense"] else dict.fromkeys(own, 0.0)
        # The clip was decoded once, but either arm alone would have had to do it.
        totals = {"own": sum(own.values()) + dense["decode"], "dense": sum(dense.values()) + own["decode"]}
        seconds["rows"] += 1
        for arm, timing in (("own", own), ("dense", dense)):
            seconds[arm] += totals[arm]
            seconds[f"{arm}_first"] += totals[arm] if dense["vision"] else 0
            seconds[f"{arm}_tower"] += timing["vision"] + timing["plan"]
            seconds[f"{arm}_prefill"] += timing["prefill"]
        if row["dense"]:
            self._drops_tokens |= row["prediction"].get("visual_tokens") != row["dense"].get("visual_tokens")

    def metrics(self) -> dict[str, float]:
        seconds = self._seconds
        own = {"seconds_per_item": seconds["own"] / seconds["rows"]} if seconds["rows"] else {}
        if not seconds["dense_tower"]:
            return own
        stages = ["tower", "prefill"] if self._drops_tokens else ["tower"]
        saved = sum(seconds[f"dense_{stage}"] - seconds[f"own_{stage}"] for stage in stages)
        return {
            **{
                f"{stage}_speedup": seconds[f"dense_{stage}"] / seconds[f"own_{stage}"]
                for stage in ("tower", "prefill")
                if seconds[f"own_{stage}"]
            },
            "end_to_end_speedup": seconds["dense"] / seconds["own"],
            "first_question_speedup": seconds["dense_first"] / seconds["own_first"],
            "tower_share": seconds["dense_tower"] / seconds["dense"],
            "speedup_ceiling": seconds["dense"] / (seconds["dense"] - saved),
            **own,
            "dense_seconds_per_item": seconds["dense"] / seconds["rows"],
        }
