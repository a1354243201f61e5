"""The terms that a report uses."""

from collections.abc import Sequence

from vlmx.analysis.policy.costs import FRESH_FRAMES, VISUAL_TOKENS
from vlmx.analysis.report.models import is_hybrid, is_retriever
from vlmx.analysis.report.sections import Section


def glossary(sections: Sequence[Section]) -> dict[str, str]:
    """Only those that these runs call for."""
    lines = [line for section in sections for line in section.lines.values()]
    entries = [line.entry for line in lines]
    roles, costs = {entry.role for entry in entries}, {cost for section in sections for cost in section.costs}
    headlines = {section.benchmark.headline for section in sections}

    def is_measured(metric: str) -> bool:
        return any(entry.run.metrics.get(metric) is not None for entry in entries)

    terms = [
        (True, "Dense (D)", "Every frame is encoded whole, and the model reads all its tokens."),
        ("policy" in roles, "Policy (P)", "A run that reuses blocks of earlier frames, or drops tokens."),
        ("control" in roles, "Control (C)", "A check on what a score rests on, such as showing no video."),
        ("identity" in roles, "Identity (I)", "A check that the route of reuse, with nothing reused, equals dense."),
        (
            is_measured("reuse_ratio_mean"),
            "Reuse ratio",
            "The share of the picture's blocks that take an earlier frame's features, over all frames but the first.",
        ),
        (
            FRESH_FRAMES in costs,
            "Fresh frames",
            "A cost, not a score: how many frames' worth of blocks are computed afresh for an item. "
            "For N frames it is 1 + (N - 1)(1 - reuse ratio), so N for dense.",
        ),
        (VISUAL_TOKENS in costs, "Visual tokens", "How many tokens of video the language model reads for an item."),
        (
            any(trade.front for section in sections for trade in section.trade_offs),
            "Front",
            "The Pareto front: runs for which no rival of the same model scores more at no more cost, or as much "
            "at less. It goes by the scores alone, not by their intervals.",
        ),
        (
            any("dominated" in line.standing for line in lines),
            "Dominated",
            "A dense run scores at least as much, at no more cost.",
        ),
        (any(line.is_repeat for line in lines), "Same plans", "Both runs reused the same blocks on every item."),
        (
            any(line.versus for line in lines),
            "Cannot tell",
            "The 95% interval of the difference, taken item by item, includes 0. That does not show the two equal.",
        ),
        (is_measured("agreement"), "Agreement", "How often a run gives the same answer as its own dense arm."),
        (True, "Unparsed", "A reply from which no answer could be read. It scores 0, unless a fallback stands in."),
        ("pair_accuracy" in headlines, "Pair accuracy", "The share of pairs in which both items are right."),
        ("miou" in headlines, "IoU", "The overlap of the predicted and the true interval, over their union."),
        (any(map(is_retriever, entries)), "Retriever", "Matches the question with single frames of the whole video."),
        (any(map(is_hybrid, entries)), "Hybrid", "A retriever finds a few windows, and a model sees only those."),
    ]
    return {term: meaning for applies, term, meaning in terms if applies}
