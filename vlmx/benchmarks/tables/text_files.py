"""Reading a text file in whatever encoding it was saved."""

import codecs
import logging
import re
from pathlib import Path

from vlmx.core.errors import UsageError

logger = logging.getLogger(__name__)

_MARKS = (  # UTF-32 first, since its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# What other code pages, and damaged UTF-8, look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{3}|[\x80-\xff]{4}|[a-z][\xc0-\xd6\xd8-\xde]|[\xc2-\xdd][\x80-\xbf]|\xe2\x80|[a-zA-Z][\xa1-\xac\xb1\xb3"
    rb"\xb6\xb9\xbc-\xbf][a-z]|[\x81-\x83\x86-\x8b\x8d-\x90\x98\x9a\x9b\x9d-\x9f\xa4\xa6\xa8\xaf\xb8\xd0\xde\xf0\xfe]"
)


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
    try:
        text = data.decode(encoding or _encoding_of(data, path))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        option = f", or name its encoding, as in {encoding_key}={_guess(data)}" if encoding_key else ""
        raise UsageError(f"{path}, line {line}: the text is not {error.encoding}. Save it as UTF-8{option}.") from error
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: there is a NUL byte. Remove it, or check that the file is text.")
    return text


def _encoding_of(data: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if _NOT_WESTERN.search(data):
            raise
        sample = " ".join(data[max(error.start - 15, 0) : error.start + 15].decode("cp1252").split())
        logger.warning(
            '%s is not UTF-8, so it is read as Windows-1252. Check that this looks right: "%s"', path, sample
        )
        return "cp1252"
    return "utf-8"


def _guess(data: bytes) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(data[:1_000_000]).best()
    return best.encoding if best else "cp1252"
