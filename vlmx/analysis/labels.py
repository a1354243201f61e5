"""Short names for runs, made of the settings in which they differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlmx.analysis.entries import RATE_KEYS, Entry
from vlmx.analysis.policy.front import TradeOff, grouped
from vlmx.core.declared import Effect
from vlmx.core.values import CODE, TARGET

_PHRASES = {
    "statistic": "{}",
    "static_threshold": "static<{}",
    "shifted_threshold": "shifted<{}",
    "max_age": "max age {}",
    "sticky_window": "sticky {}",
    "refresh_interval": "refresh {}",
    "cache_mode": "{}",
    "sampling": "{}",
    "seed": "seed {}",
}
# Said only when there is nothing else to say.
_OFF = {
    ("max_age", "null"): "no max age",
    ("sticky_window", "null"): "not sticky",
    ("refresh_interval", "0"): "no refresh",
    ("cache_mode", "default"): "reuse",
}


def run_labels(trade: TradeOff) -> dict[Entry, str]:
    entries = trade.entries
    if any(entry.drops_tokens for entry in entries):
        return _method_labels(trade)
    # A retriever is dense too, so the word is kept for runs that are a baseline to something.
    has_baselines = len({(entry.role, entry.sampling) for entry in entries if entry.role != "control"}) > 1
    labels = {}
    for alike in grouped(entries, lambda entry: (entry.role, entry.control)):
        for entry, settings in zip(alike, _distinctions([_reuse_settings(entry) for entry in alike]), strict=True):
            detail, frames = _phrase(settings), entry.sampling
            if entry.role == "policy":
                labels[entry] = detail or f"reuse, {frames}"
            elif entry.role == "dense" and not has_baselines:
                labels[entry] = _without_benchmark(entry.run.record.name)
            else:
                name = {"dense": f"dense, {frames}", "identity": "identity"}.get(entry.role, entry.control)
                labels[entry] = f"{name}, {detail}" if detail else name
    return labels


def protocol_labels(protocols: Sequence[Mapping[str, Any]]) -> list[str]:
    """By what the user set, if that tells them apart; otherwise by what the backend settled on too."""
    typed = [{key: value for key, value in each.items() if not key.startswith("backend.")} for each in protocols]
    is_enough = len({json.dumps(each, sort_keys=True) for each in typed}) == len(typed)
    return [
        ", ".join(f"{key}={value}" for key, value in each.items())
        for each in _distinctions(typed if is_enough else protocols)
    ]


def _method_labels(trade: TradeOff) -> dict[Entry, str]:
    """Where methods meet, each label gives the method and its budget, and then whatever else differs."""
    labels = {}
    policies = [entry for entry in trade.entries if entry.role == "policy"]
    says_sampling = len({entry.sampling for entry in policies}) > 1
    for alike in grouped(trade.entries, lambda entry: (entry.control, entry.method)):
        settings = [_reuse_settings(entry) for entry in alike]
        for entry, each in zip(alike, settings, strict=True):
            each.pop("sampling", None)
            if entry.budget is not None:
                each.pop(entry.budget_key.removeprefix("planner."), None)
        for entry, each, distinct in zip(alike, settings, _distinctions(settings), strict=True):
            if entry.budget is None:  # a user's reducer says its budget in arguments of its own
                arguments = (key for key in each if key.startswith("reducer.") and not key.endswith((TARGET, CODE)))
                distinct |= {key: _text(each[key]) for key in arguments}
            frames = entry.sampling
            if trade.has_fewer_frames(entry) and trade.fullest and entry.frame_count and trade.fullest.frame_count:
                frames = f"{entry.frame_count} of {trade.fullest.frame_count}"
            parts = [
                entry.control if entry.role == "control" else "",
                trade.method_of(entry),
                "" if entry.budget is None else f"budget {100 * entry.budget:.6g}%",
                frames if says_sampling or entry.role != "policy" else "",
                _phrase({key.removeprefix("reducer."): value for key, value in distinct.items()}),
            ]
            labels[entry] = ", ".join(filter(None, parts))
    return labels


def _without_benchmark(name: str) -> str:
    """The section's title names it."""
    return " ".join(word for word in name.split(" ") if not word.startswith("benchmark=")) or name


def _reuse_settings(entry: Entry) -> dict[str, Any]:
    settings = entry.identity.only(Effect.TUNED, Effect.PROBING)
    planner = {key.removeprefix("planner."): settings.pop(key) for key in [*settings] if key.startswith("planner.")}
    sampling = {} if entry.role == "dense" else {"sampling": entry.sampling}  # a dense run's name says it
    others = {key: value for key, value in settings.items() if key not in ("frame_count", *RATE_KEYS)}
    return (planner if entry.has_planner else {}) | sampling | others


def _distinctions(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """The differing settings that all have, and as few others as it takes to tell them all apart."""
    texts = [{key: _text(value) for key, value in each.items()} for each in settings]

    def told_apart(keys: Sequence[str]) -> int:
        return len({tuple(each.get(key) for key in keys) for each in texts})

    differing = [key for key in dict.fromkeys(key for each in texts for key in each) if told_apart([key]) > 1]
    keys = [key for key in differing if all(key in each for each in texts) and not key.endswith((TARGET, CODE))]
    for key in sorted(differing, key=lambda key: key.endswith((TARGET, CODE))):
        if told_apart([*keys, key]) > told_apart(keys):
            keys.append(key)
    return [{key: each[key] for key in differing if key in keys and key in each} for each in texts]


def _phrase(settings: Mapping[str, str]) -> str:
    said = [
        _PHRASES[key].format(value) if key in _PHRASES else f"{key}={value}"
        for key, value in settings.items()
        if (key, value) not in _OFF
    ]
    return ", ".join(said or [_OFF[setting] for setting in settings.items()])


def _text(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
