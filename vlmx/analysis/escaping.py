"""Users' and models' words, kept as text in each format."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Literal

_HIDDEN_CATEGORIES = ("Cc", "Cs")
_BIDI_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
_CHARACTERS_A_LINE = 84  # of an article, in \footnotesize
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
)


def visible(text: str, keep: str = "") -> str:
    """Spells out controls, lone surrogates and direction overrides, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if _is_hidden(character) and character not in keep else character for character in text
    )


def latex_text(text: str) -> str:
    return re.sub(r"(?<=-)(?=-)|(?<=')(?=')", "{}", visible(text).translate(_LATEX))  # or they join as ligatures


def latex_name(text: str, width: float = 0.5) -> str:
    """Lines may break inside a word that is too long for its column, whose `width` is a share of the line."""
    room = round(width * _CHARACTERS_A_LINE)

    def breakable(word: str) -> str:
        pieces = textwrap.wrap(word, room // 2) if len(word) > room else [word]
        return r"\allowbreak{}".join(map(latex_text, pieces))

    return " ".join(map(breakable, visible(text).split(" ")))


def latex_stack(lines: Iterable[str], level_with: Literal["t", "b"]) -> str:
    """Lines of LaTeX in one cell, whose top or bottom line is level with the row."""
    stacked = list(lines)
    if len(stacked) < 2:
        return "".join(stacked)
    return rf"\begin{{tabular}}[{level_with}]{{@{{}}r@{{}}}}" + r"\\".join(stacked) + r"\end{tabular}"


def latex_heading(text: str) -> str:
    """Over a column of numbers, on as many lines as it takes. A name may break after an underscore."""
    words = re.sub(r"_(?=\S)", "_\t", visible(text))
    lines = textwrap.wrap(words, 11, expand_tabs=False, replace_whitespace=False, break_long_words=False)
    return latex_stack((latex_text(line.replace("\t", "")) for line in lines), "b")


def latex_label(name: str, part: int = 1) -> str:
    """For the first float of a table, or a later one."""
    return rf"\label{{tab:{re.sub(r'[^A-Za-z0-9_-]+', '-', name)}{f'-part{part}' * (part > 1)}}}"


def markdown_text(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and is left alone."""
    return re.sub(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))


def csv_lines(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(csv_cell, row) for row in rows)
    return buffer.getvalue()


def csv_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula. Numbers are left alone, negative ones too."""
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _is_hidden(character: str) -> bool:
    return (
        unicodedata.category(character) in _HIDDEN_CATEGORIES or unicodedata.bidirectional(character) in _BIDI_CONTROLS
    )
