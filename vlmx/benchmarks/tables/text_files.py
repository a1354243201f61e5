"""Reading a text file in whatever encoding it was saved."""

import logging
import math
import re
from contextlib import suppress
from pathlib import Path

from charset_normalizer import from_bytes

from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def require_file(path: Path, max_bytes: int) -> None:
    """Refuse, before reading it, what is not a file of a workable size."""
    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Correct the path.")
    require_size(path, path.stat().st_size, max_bytes)


def require_size(path: Path, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise UsageError(
            f"{path} holds {size_bytes / 1e6:,.0f} MB, over the limit of {max_bytes / 1e6:,.0f} MB. Split it."
        )


def read_text(path: Path, max_bytes: int, encoding: str | None = None, encoding_key: str | None = None) -> str:
    """The file's text, with every kind of line end as a newline. `encoding_key` is how the user may name one."""
    require_file(path, max_bytes)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    advice = "Save it as UTF-8" + (f", or name its encoding, as in {encoding_key}=cp1251" if encoding_key else "")
    text = _decoded_as(encoding, data, path, advice) if encoding else _decoded(data, path, advice)
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: there is a NUL byte. Remove it, or check that the file is text.")
    return text


def _decoded(data: bytes, path: Path, advice: str) -> str:
    if b"\0" not in data:  # UTF-16 with no mark is often valid UTF-8 too, but for its zeros
        with suppress(UnicodeDecodeError):
            return data.decode()
    # The library ranks readings by how much they look like prose, which rows of prices and units do not. So none is
    # refused for its looks, and only the first characters, mostly a header, are ranked. All must decode.
    match = from_bytes(
        data, steps=1, chunk_size=24, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {advice}.")
    text = str(match)
    if match.encoding == "cp1252" and (unusual := re.search(r"[^\0-\x7f]", text)):
        sample = " ".join(text[max(unusual.start() - 15, 0) : unusual.start() + 15].split())
        logger.warning(
            '%s is read as Windows-1252. Check that this looks right: "%s". If not: %s.', path, sample, advice
        )
    return text


def _decoded_as(encoding: str, data: bytes, path: Path, advice: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: the text is not {encoding}. {advice}.") from error
