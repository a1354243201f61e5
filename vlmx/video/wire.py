"""Messages between a `Decoder` and its child process."""

import pickle
import socket
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from vlmx.video.fit import Canvas
from vlmx.video.index import VideoIndex

_LENGTH_BYTES = 8
_TICK_S = 0.1


@dataclass(frozen=True)
class IndexRequest:
    path: Path
    folder_fps: float | None
    exact: bool


@dataclass(frozen=True)
class FramesRequest:
    path: Path
    index: VideoIndex
    positions: tuple[int, ...]
    canvas: Canvas
    threads: int


class Signal(Enum):
    PROGRESS = auto()
    READY = auto()
    """Sent at the start, and after the last result of each request."""


class Wire:
    """One end of a private socket pair. Raises `TimeoutError` on silence, `EOFError` or `OSError` on a lost peer."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.settimeout(_TICK_S)

    def send(self, message: Any, timeout_s: float = float("inf")) -> None:
        arrays: list[pickle.PickleBuffer] = []  # sent from their own memory, to spare two copies of each frame
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
        head = pickle.dumps((body, [array.raw().nbytes for array in arrays]))
        for part in (memoryview(len(head).to_bytes(_LENGTH_BYTES) + head), *(array.raw() for array in arrays)):
            _transfer(self._connection.send, part, timeout_s)

    def receive(self, timeout_s: float = float("inf")) -> Any:
        def read(byte_count: int) -> bytearray:
            part = bytearray(byte_count)
            _transfer(self._connection.recv_into, memoryview(part), timeout_s)
            return part

        body, sizes = pickle.loads(read(int.from_bytes(read(_LENGTH_BYTES))))
        return pickle.loads(body, buffers=[read(size) for size in sizes])

    def close(self) -> None:
        self._connection.close()


def _transfer(move: Callable[[memoryview], int], rest: memoryview, timeout_s: float) -> None:
    # Ticks are counted instead of reading a clock, so a night of sleep or suspension costs one tick.
    silent_ticks = 0
    while rest:
        try:
            moved = move(rest)
        except TimeoutError:
            silent_ticks += 1
            if silent_ticks * _TICK_S >= timeout_s:
                raise
            continue
        if moved == 0:
            raise EOFError
        rest, silent_ticks = rest[moved:], 0
