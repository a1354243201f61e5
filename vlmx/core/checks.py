"""Refusals of bad settings, worded alike everywhere."""

import difflib
import math
from collections.abc import Collection, Iterable

from vlmx.core.errors import UsageError

_IDS_OFFERED = 3


def require_range(key: str, value: float, low: float, high: float = math.inf) -> None:
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise UsageError(f"{key}={value} is out of range. Give a value {allowed}.")


def require_choice(key: str, value: str, allowed: Iterable[str]) -> None:
    choices = list(allowed)
    if value not in choices:
        raise UsageError(f"{key}={value} is not known.{suggestion(value, choices)} Choose from: {', '.join(choices)}.")


def nearest(typed: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(typed, list(known), n=3, cutoff=0.4)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or nothing."""
    close = difflib.get_close_matches(str(typed), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def nearest_ids(typed: str, known: Collection[str]) -> str:
    """A sentence naming a few ids. Those that hold the typed one come first, since people leave out a prefix."""
    holding = sorted((each for each in known if typed.casefold() in each.casefold()), key=len)
    close = holding[:_IDS_OFFERED] or nearest(typed, known)
    listed = ", ".join(map(repr, close or list(known)[:_IDS_OFFERED]))
    return f" {'The nearest ids are' if close else 'The first ids are'} {listed}." if known else ""
