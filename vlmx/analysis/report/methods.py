"""A panel of score against a cost, with one series a method."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes

from vlmx.analysis.policy.costs import VISUAL_TOKENS
from vlmx.analysis.policy.front import DENSE, FEWER_FRAMES, Point, TradeOff, grouped
from vlmx.analysis.report.names import fitted
from vlmx.analysis.report.plotting import BLUE, GREY, INK, ORANGE, mark, side_by_side
from vlmx.analysis.report.sections import Section

_LOOKS = {
    "pruned": (BLUE, "o"),
    "EVS": (ORANGE, "^"),
    "random": ("#009E73", "v"),
    FEWER_FRAMES: (GREY, "D"),
    DENSE: (INK, "s"),
}
_OTHER_COLOURS, _OTHER_MARKERS = ("#CC79A7", "#E69F00", "#56B4E9"), ("P", "X", "p", "<", ">")


def _series(trade: TradeOff) -> dict[str, list[Point]]:
    """The shipped methods first, and each in order of cost."""
    policies = [policy.point for policy in trade.policies if policy.point.entry.role == "policy"]
    series = grouped([*policies, *trade.dense], lambda point: _method(trade, point))
    named = {_method(trade, same[0]): same for same in series}
    return {name: named[name] for name in (*_LOOKS, *named) if name in named}


def draw_methods(axes: Axes, trade: TradeOff, section: Section) -> None:
    """A method looks the same in all of a section's panels."""
    others = dict.fromkeys(entry.method for entry in section.lines if entry.method not in _LOOKS)
    looks = _LOOKS | dict(zip(others, zip(cycle(_OTHER_COLOURS), cycle(_OTHER_MARKERS)), strict=False))
    series = _series(trade)
    shifted = [name for name in series if name != DENSE] if trade.cost is VISUAL_TOKENS else []
    labels = fitted([name[0].upper() + name[1:] for name in series], 40)
    for (name, points), label in zip(series.items(), labels, strict=True):
        mark(
            axes,
            [point.cost for point in points],
            [point.score for point in points],
            color=looks[name][0],
            marker=looks[name][1],
            linestyle="-" if name in (DENSE, FEWER_FRAMES) or _is_curve(points) else "none",
            linewidth=1,
            label=label,
            transform=side_by_side(axes, shifted.index(name), len(shifted)) if name in shifted else axes.transData,
        )
    axes.set_xlim(0, 1.06 * max(point.cost for points in series.values() for point in points))


def _method(trade: TradeOff, point: Point) -> str:
    return DENSE if point.arm.name == "dense" else trade.method_of(point.entry)


def _is_curve(points: Sequence[Point]) -> bool:
    """A line says that only the budget changes along it."""
    budgets = {point.entry.budget for point in points}
    return None not in budgets and len(budgets) == len(points) and len({p.entry.sampling for p in points}) == 1
