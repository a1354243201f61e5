"""Long names made to fit, and lists of tags made short."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from os.path import commonprefix

from vlmx.analysis.escaping import visible
from vlmx.analysis.policy.front import grouped

_CONTEXT = 8
"""Characters kept before the place where two names part."""


def fitted(names: Sequence[str], length: int) -> list[str]:
    """Each within `length`, of 24 or more. The middle goes first, unless two names differ only there."""
    whole = {name: visible(name) for name in names}
    short = {name: _without_middle(text, length) for name, text in whole.items()}
    for alike in grouped(short, short.__getitem__):
        if len(texts := {whole[name] for name in alike}) > 1:
            start = len(commonprefix(list(texts))) - _CONTEXT  # noqa: RUF071 (they are not paths)
            short |= zip(alike, fitted([f"…{whole[name][start:]}" for name in alike], length), strict=True)
    return [short[name] for name in names]


def wrapped(names: Sequence[str], width: int, most_lines: int = 3) -> list[str]:
    """For a figure. Breaks fall between words, which may take a line more."""
    return [textwrap.fill(name, width, break_on_hyphens=False) for name in fitted(names, width * most_lines)]


def tag_ranges(tags: Iterable[str]) -> str:
    """Three or more in a row are given by their ends."""
    numbered = sorted((re.sub(r"\d", "", tag), int(re.sub(r"\D", "", tag))) for tag in tags)
    parts = []
    for _, pairs in groupby(enumerate(numbered), lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        run = [f"{letter}{number}" for _, (letter, number) in pairs]
        parts += [f"{run[0]}\N{EN DASH}{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts)


def _without_middle(text: str, length: int) -> str:
    head = length // 2
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"
