"""The grounding demo: two drawn videos of three minutes, in which a few shapes each show for some seconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlmx.benchmarks.prompts import grounding_prompt
from vlmx.core.declared import Operational
from vlmx.core.protocols import Benchmark, BenchmarkInfo
from vlmx.core.records import Clip, Item, Prompt, View
from vlmx.video.write import write_video

_DRAWING_VERSION = 1  # in the files' names, so that a changed drawing never meets an old file
_SIZE, _SECONDS, _FPS = 256, 180, 2
_COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (250, 210, 20)}


@dataclass(frozen=True)
class _Event:
    colour: str
    shape: str
    start_s: float
    end_s: float


_VIDEOS = (
    (
        _Event("red", "circle", 12, 20),
        _Event("blue", "square", 51.5, 63),
        _Event("green", "triangle", 98, 104.5),
        _Event("yellow", "cross", 150, 165),
    ),
    (
        _Event("yellow", "triangle", 25.5, 34),
        _Event("green", "circle", 70, 82),
        _Event("blue", "cross", 121, 128.5),
        _Event("red", "square", 160, 170),
    ),
)


class DemoGrounding(Benchmark):
    def __init__(self, folder: Operational[Path] = Path("outputs/demo")) -> None:
        self._folder = Path(folder)

    def info(self) -> BenchmarkInfo:
        return BenchmarkInfo(name="demo_grounding", task="grounding", headline="miou", is_demo=True)

    def items(self) -> Sequence[Item]:
        return [item for number, events in enumerate(_VIDEOS) for item in self._items_of(number, events)]

    def prompt(self, item: Item, view: View) -> Prompt:
        return grounding_prompt(item.question, view.duration_s)

    def _items_of(self, number: int, events: Sequence[_Event]) -> Iterator[Item]:
        path = self._folder / f"events-{number}-v{_DRAWING_VERSION}.mp4"
        if not path.exists():
            write_video(path, _frames(events), _FPS)
        for event in events:
            yield Item(
                item_id=f"demo_grounding:{number}:{event.shape}",
                clip=Clip(path),
                video_id=f"events-{number}",
                question=f"a {event.colour} {event.shape}",
                interval_s=(float(event.start_s), float(event.end_s)),
            )


def _frames(events: Sequence[_Event]) -> Iterator[NDArray[np.uint8]]:
    blank = np.full((_SIZE, _SIZE, 3), 255, dtype=np.uint8)
    pictures = {event: _drawn(event, blank) for event in events}
    for frame in range(_SECONDS * _FPS):
        yield next((pictures[event] for event in events if event.start_s <= frame / _FPS < event.end_s), blank)


def _drawn(event: _Event, blank: NDArray[np.uint8]) -> NDArray[np.uint8]:
    y, x = np.meshgrid(*[np.linspace(-1.5, 1.5, _SIZE)] * 2, indexing="ij")
    square = np.maximum(abs(x), abs(y)) < 1
    shapes = {
        "circle": x**2 + y**2 < 1,
        "square": square,
        "triangle": square & (2 * abs(x) < y + 1),
        "cross": square & (np.minimum(abs(x), abs(y)) < 0.3),
    }
    picture = blank.copy()
    picture[shapes[event.shape]] = _COLOURS[event.colour]
    return picture
