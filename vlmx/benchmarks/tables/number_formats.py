"""The text that a spreadsheet shows for a number."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

# Quoted or escaped text, a currency, padding, a colour, or a sign that stands for itself.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[A-Za-z]+\d*\]|([$€£¥%()+: -])')
_FORMAT = re.compile(
    rf"(?P<before>(?:{_LITERAL.pattern})*)"
    r"(?:(?P<general>(?i:general)|@)|(?P<whole>#\\? )?\?+/(?P<under>\?+)|(?P<digits>[#0,]*[#0])(?:\.(?P<places>0*#*))?)"
    rf"(?P<after>(?:{_LITERAL.pattern})*)"
)
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)


def shown_text(value: float, number_format: str) -> str | None:
    """None for a format that is not plain digits or a fraction, with text on either side."""
    sections = number_format.split(";")
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    found = _FORMAT.fullmatch(sections[index])
    if not found or re.search(r"\[[<>=]", number_format):
        return None
    is_percent = any(literal[4] == "%" for literal in _LITERAL.finditer(found["before"] + found["after"]))
    size = Decimal(repr(abs(value))) * (100 if is_percent else 1)
    if found["general"]:
        number = f"{size.normalize():f}"
    elif found["under"]:
        number = _fraction(Fraction(size).limit_denominator(10 ** len(found["under"]) - 1), bool(found["whole"]))
    else:
        number = _digits(size, found["digits"], found["places"])
    sign = "-" if value < 0 and index == 0 else ""
    return f"{sign}{_text(found['before'])}{number}{_text(found['after'])}".strip()


def _text(literals: str) -> str:
    return _LITERAL.sub(lambda literal: "".join(filter(None, literal.groups())), literals)


def _fraction(size: Fraction, is_mixed: bool) -> str:
    if not is_mixed:
        return f"{size.numerator}/{size.denominator}"
    return " ".join(str(part) for part in divmod(size, 1) if part) or "0"


def _digits(size: Decimal, digits: str, places: str | None) -> str:
    rounded = size.quantize(Decimal(10) ** -len(places or ""), context=_WIDE)
    whole, _, decimals = f"{rounded:{',' if ',' in digits else ''}f}".partition(".")
    whole = whole.lstrip("0").zfill(digits.count("0"))
    return whole if places is None else f"{whole}.{decimals.rstrip('0').ljust(places.count('0'), '0')}"
