"""A remote file that `zipfile` can read as if it were local, moving only the bytes that it asks for."""

from bisect import bisect_right
from collections.abc import Iterable

from fsspec.spec import AbstractBufferedFile

from vlmx.assets.transfer import Remote, stream

_MOST_AHEAD_BYTES = 32 << 20


class RangeFile(AbstractBufferedFile):
    """`remote` must have a known size, and a server that answers range requests."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(None, remote.url, size=remote.size_bytes or 0, cache_type="readahead", block_size=0)
        self._remote = remote
        self._spans: list[tuple[int, int]] = []

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        """Name the stretches that will be read. It reads ahead within adjoining ones, as hosts count requests."""
        self._spans = []
        for start, stop in sorted(spans):
            if self._spans and self._spans[-1][1] >= start:
                start = self._spans.pop()[0]
            self._spans.append((start, stop))

    def seek(self, loc: int, whence: int = 0) -> int:
        try:
            return super().seek(loc, whence)
        except ValueError as error:  # zipfile knows a file that is too short by an OSError
            raise OSError(error) from error

    def _fetch_range(self, start: int, end: int) -> bytes:
        before = bisect_right(self._spans, (start, self.size))
        ahead = min(self._spans[before - 1][1] if before else 0, start + _MOST_AHEAD_BYTES, self.size)
        return b"".join(stream(self._remote, start, max(end, ahead)))
