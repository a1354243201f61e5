"""Decoding chosen frames of a video file."""

import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from vlmx.core.errors import VideoError
from vlmx.core.records import Frame
from vlmx.video.file import Progress, VideoFile
from vlmx.video.fit import Canvas
from vlmx.video.index import StaleIndex, VideoIndex

_MAX_THREADS = 8
_AHEAD_BYTES = 128 * 2**20  # of frames that the caller has not yet taken
_MAX_UNORDERED = 32  # frames; with more, the order of work hardly matters
_MAX_QUEUED = 16  # frames of one group


@dataclass(frozen=True)
class _Group:
    """The packets from one keyframe to the last one needed, by their place in decoding order."""

    key: int
    wanted: list[int]
    """In display order."""
    output: "queue.Queue[Frame | Exception]"


def read_file(
    path: Path, index: VideoIndex, positions: Sequence[int], canvas: Canvas, progress: Progress, threads: int
) -> Iterator[Frame]:
    """The frames at rising `positions`. After an error threads may be left waiting, so the process should end."""
    if index.packets is None:
        return _counted(path, positions, canvas, progress)
    return _sought(path, index.packets, positions, canvas, progress, min(threads, _MAX_THREADS))


def _counted(path: Path, positions: Sequence[int], canvas: Canvas, progress: Progress) -> Iterator[Frame]:
    with VideoFile(path, progress) as source:
        frames = enumerate(frame for packet in chain(source.packets(), [None]) for frame in source.decode(packet))
        for wanted in positions:
            frame = next((frame for position, frame in frames if position == wanted), None)
            if frame is None:
                raise VideoError(f"{path} changed while it was being read. Run again once it is complete.")
            yield source.draw(frame, canvas)


def _sought(
    path: Path, packets: NDArray[np.void], positions: Sequence[int], canvas: Canvas, progress: Progress, threads: int
) -> Iterator[Frame]:
    """Groups of pictures do not depend on one another, so each thread takes whole ones."""
    seekers: dict[int, _Seeker] = {}

    def work(group: _Group) -> None:
        try:
            seeker = seekers.get(thread := threading.get_ident()) or _Seeker(path, packets, progress)
            for frame in seekers.setdefault(thread, seeker).frames(group, canvas):
                group.output.put(frame)
        except Exception as error:
            group.output.put(error)

    pool, frames_ahead = ThreadPoolExecutor(threads), _AHEAD_BYTES // (canvas.width * canvas.height * 3)
    in_flight: deque[_Group] = deque()
    if len(positions) <= min(frames_ahead, _MAX_UNORDERED):
        # All of them may wait in memory, so the longest groups go first and the threads finish together.
        in_flight.extend(_groups(packets, positions, len(positions)))
        for group in sorted(in_flight, key=lambda group: group.key - max(group.wanted)):
            pool.submit(work, group)
    else:
        window = 2 * threads
        for group in _groups(packets, positions, min(max(frames_ahead // window, 1), _MAX_QUEUED)):
            pool.submit(work, group)
            in_flight.append(group)
            if len(in_flight) == window:
                yield from _output_of(in_flight.popleft())
    for group in in_flight:
        yield from _output_of(group)
    pool.shutdown()
    for seeker in seekers.values():
        seeker.close()


def _output_of(group: _Group) -> Iterator[Frame]:
    for _ in group.wanted:
        result = group.output.get()
        if isinstance(result, Exception):
            raise result
        yield result


def _groups(packets: NDArray[np.void], positions: Sequence[int], queue_size: int) -> Iterator[_Group]:
    stamps, shown, keys = packets["pts"], np.flatnonzero(packets["is_shown"]), np.flatnonzero(packets["is_key"])

    def key_for(place: int) -> int:
        key = int(np.searchsorted(keys, place, side="right")) - 1
        # In an open group, a frame shown before its keyframe also needs the group before.
        while key > 0 and stamps[keys[key]] > stamps[place]:
            key -= 1
        return int(keys[key])

    places = shown[np.argsort(stamps[shown])][list(positions)].tolist()
    return (_Group(key, list(wanted), queue.Queue(queue_size)) for key, wanted in groupby(places, key_for))


class _Seeker:
    """One thread's own decoder. Whatever it decodes is checked against the index."""

    def __init__(self, path: Path, packets: NDArray[np.void], progress: Progress) -> None:
        self._path, self._progress = path, progress
        self._stamps = packets["pts"]
        self._keys = np.flatnonzero(packets["is_key"])
        self._source: VideoFile | None = None

    def close(self) -> None:
        if self._source is not None:
            self._source.container.close()

    def frames(self, group: _Group, canvas: Canvas) -> Iterator[Frame]:
        source, packets = self._from_key(group.key)
        awaited = deque(self._stamps[group.wanted].tolist())
        latest, final = None, None
        for frame in self._decoded(source, packets, group):
            if source.is_damaged or frame.pts is None or (latest is not None and frame.pts <= latest):
                raise self._stale()
            latest = frame.pts
            if awaited and frame.pts == awaited[0]:
                awaited.popleft()
                if awaited:
                    yield source.draw(frame, canvas)
                else:
                    final = frame  # held back until the frames after it have been checked too
        if final is None or source.is_damaged:
            raise self._stale()
        yield source.draw(final, canvas)

    def _decoded(self, source: VideoFile, packets: Iterator[av.Packet], group: _Group) -> Iterator[av.VideoFrame]:
        wanted = set(group.wanted)
        # Only H.264 marks exactly the frames that nothing refers to. HEVC's mark holds within a temporal layer.
        can_skip = source.codec.name == "h264"
        for place, packet in zip(range(group.key, max(wanted) + 1), packets, strict=False):
            if packet.pts != self._stamps[place]:
                raise self._stale()
            if can_skip:
                source.codec.skip_frame = "DEFAULT" if place in wanted else "NONREF"
            yield from source.decode(packet)
        yield from source.decode(None)

    def _from_key(self, key: int) -> tuple[VideoFile, Iterator[av.Packet]]:
        """Containers seek only roughly, so aim ever earlier until the keyframe is met, and at last start afresh."""
        target = int(self._stamps[key])
        source = self._source = self._source or VideoFile(self._path, self._progress)
        rank = int(np.searchsorted(self._keys, key))
        for back in (0, 1, 4):
            if key > 0 and back <= rank:
                with suppress(av.FFmpegError):
                    source.container.seek(int(self._stamps[self._keys[rank - back]]), stream=source.stream)
                    if packets := _starting_at(source, target):
                        return source, packets
        source.container.close()
        source = self._source = VideoFile(self._path, self._progress)
        if packets := _starting_at(source, target):
            return source, packets
        raise self._stale()

    def _stale(self) -> StaleIndex:
        return StaleIndex(f"The packets of {self._path} do not match the frames that decode from them.")


def _starting_at(source: VideoFile, key_pts: int) -> Iterator[av.Packet] | None:
    packets = source.packets()
    for packet in packets:
        if packet.is_keyframe and packet.pts is not None and packet.pts >= key_pts:
            source.is_damaged = False  # a seek may land in the middle of a packet
            return chain([packet], packets) if packet.pts == key_pts else None
    return None
