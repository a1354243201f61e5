"""Finding out which members of a batch are to blame for its failure."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from vlmx.core.errors import UsageError

Member = TypeVar("Member")
Value = TypeVar("Value")


def in_halves(
    work: Callable[[Sequence[Member]], Sequence[Value]],
    batch: Sequence[Member],
    middle: Callable[[Sequence[Member]], int] = lambda batch: len(batch) // 2,
) -> Iterator[tuple[Member, Value | Exception]]:
    """A batch that fails, as for want of memory, is halved, so that only a member that fails alone gets an error."""
    values: Sequence[Value | Exception] | None = None
    try:
        values = work(batch)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        if len(batch) == 1 or isinstance(error, UsageError):
            values = [error] * len(batch)
    if values is not None:
        yield from zip(batch, values, strict=True)
        return
    cut = middle(batch)
    yield from in_halves(work, batch[:cut], middle)
    yield from in_halves(work, batch[cut:], middle)
