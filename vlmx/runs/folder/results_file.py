"""`results.jsonl`: appended to as rows finish, and readable after a crash at any byte."""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from vlmx.core.errors import UsageError
from vlmx.core.files import replacing
from vlmx.core.records import Row

logger = logging.getLogger(__name__)


def encode_row(row: Row) -> bytes:
    # A lone surrogate, as in an undecodable file name, comes out as a valid JSON escape.
    return json.dumps(row, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


def read_rows(path: Path, *, skip_damaged: bool = False) -> Iterator[Row]:
    """Rows in the order of the items, one at a time. Where an item was tried again, its last row stands.

    A torn last line is an item that was in flight. Damage elsewhere is refused, unless the items will be run again.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        offsets, offset = {}, 0
        for number, line in enumerate(file, start=1):
            try:
                offsets[json.loads(line)["position"]] = offset
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and line.strip():
                    if not skip_damaged:
                        raise UsageError(
                            f"Line {number} of {path} is damaged. Resume the run, which does that item again."
                        ) from None
                    logger.warning("Line %d of %s is damaged, so its item will be run again.", number, path)
            offset += len(line)
        for position in sorted(offsets):
            file.seek(offsets[position])
            yield json.loads(file.readline())


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Replace the file whole. `rows` may be read from it."""
    with replacing(path) as file:
        file.writelines(map(encode_row, rows))
