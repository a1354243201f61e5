"""Signs of damage that show without decoding."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import av
import av.logging

from vlmx.video.file import VideoFile

_TS_PACKET_BYTES = (188, 192, 204)


@contextmanager
def watched(open_source: Callable[[], VideoFile]) -> Iterator[tuple[VideoFile, Callable[[], bool]]]:
    """Open a source, with a way to ask whether it has shown damage so far.

    A demuxer that skips a broken stretch says so only in FFmpeg's log, which is safe to read while one thread runs.
    """
    av.logging.set_skip_repeated(False)
    av.logging.set_level(av.logging.WARNING)
    try:
        with av.logging.Capture() as log, open_source() as source:
            # MP4 lists its packets, so it skips none, and it reports harmless oddities as errors.
            demuxer = None if source.format == "mov" else source.container.format.name

            def is_damaged() -> bool:
                said = [(level, text) for level, name, text in log if name == demuxer]
                return source.is_damaged or any(level <= av.logging.ERROR or "corrupt" in text for level, text in said)

            yield source, is_damaged
    finally:
        av.logging.set_level(None)


def is_cut_short(source: VideoFile) -> bool:
    """Whether the file ends before the bytes that its own header lists. Declared counts and durations often lie."""
    file_bytes = source.path.stat().st_size
    with source.path.open("rb") as file:
        head = file.read(256)
    match source.format:
        case "mov" if entries := source.stream.index_entries:
            last = entries[len(entries) - 1]
            return last.pos + last.size > file_bytes
        case "avi":
            return file_bytes < int.from_bytes(head[4:8], "little") < 0xFFFFFFFF
        case "matroska" if segment := re.search(rb"\x18\x53\x80\x67(.{8})", head, re.DOTALL):
            # The segment's length has as many bytes as leading zero bits plus one, and is all ones when unknown.
            width = 9 - segment[1][0].bit_length()
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(segment[1][:width]) & unknown
            return length != unknown and file_bytes < segment.start(1) + width + length
        case "mpegts":
            return all(file_bytes % packet_bytes for packet_bytes in _TS_PACKET_BYTES)
    return False


def frame_check(source: VideoFile) -> Callable[[memoryview], bool] | None:
    """A test that a packet looks like one shown frame, or None for a codec whose packets need not be."""
    codec, header = source.codec.codec.canonical_name, source.codec.extradata or b""
    match codec:
        case "h264" | "hevc":
            offset = 4 if codec == "h264" else 21
            if len(header) > offset and header[0] == 1:
                return lambda data: _is_filled_by_units(data, (header[offset] & 3) + 1)
            return lambda data: data[:3] == b"\0\0\1" or data[:4] == b"\0\0\0\1"
        case "mpeg4":  # shorter packets may be placeholders that decode to nothing
            return lambda data: len(data) >= 12 and data[:3] == b"\0\0\1"
        case "vp9":
            return lambda data: data[0] >> 6 == 2  # the frame marker
        case "av1":
            return lambda data: 0 < data[0] >> 3 < 16  # a unit's type, behind its forbidden bit
        case "mjpeg":
            return lambda data: data[:2] == b"\xff\xd8"
        case "prores":
            return lambda data: data[4:8] == b"icpf"
    return None


def _is_filled_by_units(data: memoryview, length_bytes: int) -> bool:
    offset = 0
    while offset < len(data):
        length = int.from_bytes(data[offset : offset + length_bytes])
        if length == 0:
            return False
        offset += length_bytes + length
    return offset == len(data)
