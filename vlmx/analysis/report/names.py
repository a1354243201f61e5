"""Names as a report gives them: made to fit."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from os.path import commonprefix

from vlmx.analysis.escaping import visible
from vlmx.analysis.policy.front import grouped

_CONTEXT = 8
"""Characters kept before the place where two names part."""


def fitted(names: Sequence[str], length: int) -> list[str]:
    """The middle goes first, unless two names part there. Those that no cut leaves different stay whole."""
    texts = list(map(visible, names))
    short = {text: _without_middle(text, length) for text in texts}

    def confused() -> list[list[str]]:
        return [alike for alike in grouped(short, short.__getitem__) if len(alike) > 1]

    for alike in confused():
        start = max(len(commonprefix(alike)) - _CONTEXT, 0)  # noqa: RUF071 (they are not paths)
        head = min(length // 4, start)
        short |= {text: f"{text[:head]}…{_without_middle(text[start:], length - head - 1)}" for text in alike}
    short |= {text: text for alike in confused() for text in alike}
    return [short[text] for text in texts]


def wrapped(names: Sequence[str], width: int, lines: int = 3) -> list[str]:
    """In about so many lines, for a figure. They break at a space, or else where a path or a setting does."""
    breaks = (rf".{{1,{width}}}$", rf".{{{width // 2},{width}}}(?= )", rf".{{1,{width}}}(?:(?= )|(?<=[/=-]))")
    line = re.compile(rf"(?=\S)(?:{'|'.join(breaks)}|.{{1,{width}}})")
    return ["\n".join(line.findall(name)) for name in fitted(names, width * lines)]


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
