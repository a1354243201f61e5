"""The report's figures: score against fresh frames or visual tokens, against measured time, and scores side by side."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vlmx.analysis.clocks import device_of, seconds_of
from vlmx.analysis.entries import Entry, Score
from vlmx.analysis.policy.costs import FRESH_FRAMES, SECONDS, VISUAL_TOKENS
from vlmx.analysis.policy.front import Point, Policy, T, TradeOff, competes, grouped, trade_off
from vlmx.analysis.report.frame_curves import frame_curves_figure, has_frame_curves
from vlmx.analysis.report.methods import draw_methods
from vlmx.analysis.report.names import wrapped
from vlmx.analysis.report.plotting import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PALE_BLUE,
    WIDTH_IN,
    characters,
    finish,
    frame_scores,
    label_points,
    log_frames,
    mark,
)
from vlmx.analysis.report.sections import Section

_MAX_PANELS, _MAX_LABELS, _MAX_BARS, _MAX_ROWS = 4, 8, 8, 40
_LOG_SCALE_FROM = 24


def figures_for(section: Section) -> dict[str, Callable[..., Figure]]:
    """By file name. The main one is the trade-off, if there is any to show. Each takes the section and a width."""
    figures: dict[str, Callable[..., Figure]] = {"figure": _scores_figure}
    if _trade_offs(section):
        figures = {"figure": _trade_off_figure} | ({"scores": _scores_figure} if len(section.trade_offs) > 1 else {})
    figures |= {"frames": frame_curves_figure} if has_frame_curves(section) else {}
    return figures | ({"time": _time_figure} if timed_entries(section) else {})


def _trade_offs(section: Section) -> list[TradeOff]:
    # Among several models, a lone policy does not earn a panel.
    fewest_policies = 1 if len(section.trade_offs) == 1 else 2
    return [trade for trade in section.trade_offs if len(trade.policies) >= fewest_policies or len(trade.dense) > 1]


def _trade_off_figure(section: Section, width_in: float = WIDTH_IN) -> Figure:
    """One panel for each model and protocol."""
    trades = _trade_offs(section)
    shown = sorted(trades, key=lambda trade: len(trade.entries), reverse=True)[:_MAX_PANELS]
    controls = [_controls(trade) for trade in shown]
    columns = max(map(len, controls))
    ratios = [10 * width_in / WIDTH_IN, 0.4 + 0.6 * columns] if columns else [1]
    protocols = [section.lines[trade.entries[0]].protocol for trade in shown]
    titles = wrapped(protocols, characters((width_in - 0.7) * ratios[0] / sum(ratios), 8))
    figure = Figure(figsize=(width_in, 0.5 + 2.6 * len(shown) + _height_in(titles)), layout="constrained")
    grid = figure.subplots(len(shown), len(ratios), squeeze=False, sharey=True, width_ratios=ratios)
    points = [point for trade in shown for point in _points(trade)]
    scores = [point.score for point in points] + [s for row in controls for kind in row.values() for s in kind]
    for trade, kinds, row, title in zip(shown, controls, grid, titles, strict=True):
        if trade.cost is FRESH_FRAMES:
            _draw_trade_off(row[0], trade)
            _frames_axis(row[0], [point for each in shown if each.cost is FRESH_FRAMES for point in _points(each)])
        else:
            draw_methods(row[0], trade, section)
        row[0].set_xlabel(trade.cost.axis.capitalize())
        row[0].set(title=title, ylabel=f"{section.metric_name} (%)")
        for axes in row:
            frame_scores(axes, section, scores)
        if columns:
            _draw_controls(row[1], kinds)
    labelled = [[(section.lines[p.point.entry], p.point) for p in _spread(trade.front)] for trade in shown]
    notes = []
    by_frames = [trade for trade in shown if trade.cost is FRESH_FRAMES]
    if any(len(trade.policies) - len(trade.front) > _MAX_BARS or len(trade.front) > _MAX_LABELS for trade in by_frames):
        notes.append("Intervals left out here are in the table.")
    if by_tokens := [trade for trade in shown if trade.cost is VISUAL_TOKENS]:
        notes.append(
            "Named runs are on the Pareto front. Methods are shifted a little sideways, to show each interval."
        )
        rivals = [entry for trade in by_tokens for entry in trade.entries if competes(entry, VISUAL_TOKENS)]
        if uncounted := sum(VISUAL_TOKENS.of(entry, entry.predicted) is None for entry in rivals):
            notes.append(f"{uncounted} run(s) record no visual tokens, and are not drawn.")
    if left_out := len(section.lines) - sum(len(trade.entries) for trade in shown):
        notes.append(f"{left_out} run(s) of other models or protocols are not drawn here.")
    finish(figure, section, notes, [line for row in labelled for line, _ in row])
    for row, named in zip(grid, labelled, strict=True):
        label_points(row[0], [(line.tag, point.cost, 100 * point.score.value) for line, point in named])
    return figure


def _points(trade: TradeOff) -> list[Point]:
    return [*trade.dense, *(policy.point for policy in trade.policies)]


def timed_entries(section: Section) -> list[list[Entry]]:
    """Timed runs, grouped by model, protocol and device."""
    return [
        same_device
        for trade in section.trade_offs
        for same_device in grouped(
            (
                entry
                for entry in trade.entries
                if competes(entry, SECONDS) and entry.score and seconds_of(entry.predicted)
            ),
            lambda entry: device_of(entry.predicted),
        )
    ]


def _time_figure(section: Section, width_in: float = WIDTH_IN) -> Figure:
    groups = timed_entries(section)
    shown = groups[:_MAX_PANELS]
    titles = [", ".join(filter(None, [section.lines[e].protocol, device_of(e.predicted)])) for e, *_ in shown]
    titles = wrapped(titles, characters(width_in - 0.7, 8))
    figure = Figure(figsize=(width_in, 0.3 + 2.2 * len(shown) + _height_in(titles)), layout="constrained")
    column = figure.subplots(len(shown), squeeze=False, sharey=True)[:, 0]
    scores = [score for entries in shown for entry in entries for score in (entry.score, entry.dense_score) if score]
    labelled, notes = [], []
    for axes, entries, title in zip(column, shown, titles, strict=True):
        if all(entry.method == "sparse" and entry.dense and seconds_of(entry.dense) for entry in entries):
            _draw_pairs(axes, entries)
            labelled.append(_spread(sorted(entries, key=lambda entry: entry.run.metrics["seconds_per_item"])))
            notes.append("A line joins the two arms of a run.")
        else:
            trade = trade_off(entries, SECONDS)
            draw_methods(axes, trade, section)
            labelled.append([policy.point.entry for policy in _spread(trade.front)])
            notes.append("Named runs are on the Pareto front by seconds. Only timed runs are drawn.")
        frame_scores(axes, section, scores)
        axes.set(title=title, xlabel="Measured seconds per item, end to end")
        axes.set(ylabel=f"{section.metric_name} (%)")
    if len(groups) > len(shown) or any(len(entries) > _MAX_BARS for entries in shown):
        notes.append("The table gives the runs, intervals and names left out here.")
    finish(figure, section, list(dict.fromkeys(notes)), [section.lines[entry] for row in labelled for entry in row])
    for axes, entries in zip(column, labelled, strict=True):
        places = zip(entries, _times(entries, ""), strict=True)
        label_points(axes, [(section.lines[entry].tag, s, 100 * score.value) for entry, (s, score) in places])
    return figure


def _draw_pairs(axes: Axes, entries: Sequence[Entry]) -> None:
    sparse, dense = _times(entries, ""), _times(entries, "dense_")
    for (sparse_s, sparse_score), (dense_s, dense_score) in zip(sparse, dense, strict=True):
        heights = [100 * sparse_score.value, 100 * dense_score.value]
        axes.plot([sparse_s, dense_s], heights, color=PALE_BLUE, linewidth=0.5, zorder=1)
    bars = len(entries) <= _MAX_BARS
    mark(axes, *zip(*dense, strict=True), bars=bars, color=INK, marker="s", label="Dense arm, timed beside it")
    mark(axes, *zip(*sparse, strict=True), bars=bars, color=BLUE, label="Sparse vision tower")
    axes.set_xlim(0, 1.06 * max(seconds for seconds, _ in (*sparse, *dense)))


def _draw_trade_off(axes: Axes, trade: TradeOff) -> None:
    def draw(points: Sequence[Point], **style: Any) -> None:
        mark(axes, [point.cost for point in points], [point.score for point in points], **style)

    dense, is_curve = trade.dense, len(trade.dense) > 1
    if is_curve:
        lows, highs = [100 * p.score.low for p in dense], [100 * p.score.high for p in dense]
        axes.fill_between([p.cost for p in dense], lows, highs, color=INK, alpha=0.08, linewidth=0)
    draw(dense, bars=not is_curve, color=INK, marker="s", markersize=4, linestyle="-", linewidth=1, label="Dense")
    front = trade.front
    heights = [100 * policy.point.score.value for policy in front]
    axes.step([policy.point.cost for policy in front], heights, where="post", color=BLUE, linewidth=1)
    others = [policy for policy in trade.policies if not policy.is_on_front]

    def part(policies: Sequence[Policy], is_dominated: bool) -> list[Point]:
        return [policy.point for policy in policies if (policy.dominated_by is not None) == is_dominated]

    few = len(others) <= _MAX_BARS
    faint = {"bars": few, "color": PALE_BLUE, "markersize": 4 if few else 3.2, "zorder": 2.5}
    strong = {"bars": False, "color": BLUE, "markersize": 5, "zorder": 4}
    draw([policy.point for policy in _spread(front)], color=BLUE, marker="None")
    draw(part(front, False), label="Reuse, Pareto front", **strong)
    draw(part(others, False), label="Reuse, other", **faint)
    draw(part(others, True), markerfacecolor="white", label="Dominated by dense", **faint)
    draw(part(front, True), markerfacecolor="white", label="Dominated by dense", **strong)


def _frames_axis(axes: Axes, points: Sequence[Point]) -> None:
    frames = [point.cost for point in points]
    if min(frames) > 0 and max(frames) / min(frames) >= _LOG_SCALE_FROM:
        log_frames(axes, frames)
    else:
        axes.set_xlim(min(*frames, 1) - 0.04 * max(frames), 1.04 * max(*frames, 1))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _controls(trade: TradeOff) -> dict[str, list[Score]]:
    """By kind, after the runs that differ from a control in nothing else."""
    controls = [entry for entry in trade.entries if entry.role == "control"]
    plain = filter(None, map(trade.uncontrolled, controls))
    kinds = grouped([*plain, *controls], lambda entry: entry.control)
    return {same[0].control: list(dict.fromkeys(e.score for e in same if e.score)) for same in kinds}


def _draw_controls(axes: Axes, kinds: dict[str, list[Score]]) -> None:
    axes.set_visible(bool(kinds))
    for place, (kind, scores) in enumerate(kinds.items()):
        xs = place + np.linspace(-0.4, 0.4, len(scores) + 2)[1:-1]
        colour = GREY if kind == "none" else ORANGE
        mark(axes, xs.tolist(), scores, bars=len(scores) <= _MAX_BARS, color=colour, marker="D", markersize=3.6)
    names = ["no control" if kind == "none" else kind.replace("_", " ") for kind in kinds]
    axes.set_xticks(range(len(kinds)), names, rotation=35, ha="right", rotation_mode="anchor", fontsize=7)
    axes.set(xlim=(-0.6, len(kinds) - 0.4), title="Controls")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _scores_figure(section: Section, width_in: float = WIDTH_IN) -> Figure:
    scored = [(line, line.entry.score) for line in section.lines.values() if line.entry.score]
    shown = sorted(scored, key=lambda pair: pair[1].value, reverse=True)[:_MAX_ROWS]
    names = wrapped([line.title for line, _ in shown], characters(0.5 * width_in, 7), 3 if width_in == WIDTH_IN else 4)
    names = [f"{line.tag}  {name}" for (line, _), name in zip(shown, names, strict=True)]
    heights_in = np.array([0.09 + _height_in([name]) for name in names])
    places = heights_in.cumsum() - heights_in / 2
    figure = Figure(figsize=(width_in, 0.55 + heights_in.sum()), layout="constrained")
    axes = figure.subplots()
    for place, (line, score) in zip(places, shown, strict=True):
        colour = {"control": ORANGE, "policy": BLUE}.get(line.entry.role, INK)
        axes.hlines(place, 100 * score.low, 100 * score.high, color=colour, linewidth=0.8)
        axes.plot(100 * score.value, place, "o", color=colour, markersize=4.5, clip_on=False)
    if section.chance is not None:
        axes.axvline(100 * section.chance, color=GREY, linewidth=0.8, linestyle=(0, (1, 2)), label="Chance")
    axes.set_yticks(places, names, fontsize=7)
    axes.set(
        ylim=(heights_in.sum(), 0), xlabel=textwrap.fill(f"{section.metric_name} (%)", characters(width_in / 2, 8))
    )
    axes.set_xlim(0, min(100, axes.get_xlim()[1]))
    axes.grid(axis="x")
    finish(figure, section, [f"The best {len(shown)} of {len(scored)} runs."] * (len(shown) < len(scored)))
    return figure


def _height_in(texts: Sequence[str]) -> float:
    return 0.13 * sum(len(text.splitlines()) for text in texts)


def _spread(values: Sequence[T]) -> list[T]:
    """As many as can be labelled, evenly from first to last."""
    places = np.linspace(0, len(values) - 1, min(len(values), _MAX_LABELS))
    return [values[round(place)] for place in places]


def _times(entries: Sequence[Entry], prefix: str) -> list[tuple[float, Score]]:
    scores = ((entry, entry.dense_score if prefix else entry.score) for entry in entries)
    return [(entry.run.metrics[f"{prefix}seconds_per_item"], score) for entry, score in scores if score]
