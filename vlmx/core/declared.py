"""What a setting can change, declared where it is defined. One that declares nothing can change an answer."""

from enum import Enum, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class Effect(Enum):
    OPERATIONAL = auto()
    """Says where or how fast, and cannot change an answer."""
    VOUCHED = auto()
    """Names something, such as weights, that the record also identifies by its content."""


Operational = Annotated[T, Effect.OPERATIONAL]
Vouched = Annotated[T, Effect.VOUCHED]


def code_digest(cls: type) -> str:
    return ""
