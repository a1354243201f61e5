"""Users' and models' words, kept as text in each format."""

import unicodedata

_HIDDEN_CATEGORIES = ("Cc", "Cs")
_BIDI_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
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


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def latex_text(text: str) -> str:
    return visible(text).translate(_LATEX)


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
