"""The demo: drawn clips, with questions that a small model can really answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from vlmx.benchmarks.prompts import choice_prompt
from vlmx.core.checks import require_range
from vlmx.core.declared import Operational
from vlmx.core.protocols import Benchmark, BenchmarkInfo
from vlmx.core.records import Clip, Item, Prompt, View
from vlmx.video.write import write_video

_DRAWING_VERSION = 1  # in the files' names, so that a changed drawing never meets an old file
_SIZE, _FRAMES, _FPS = 512, 32, 8
_COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (250, 220, 30)}
_WORDS, _NUMBERS = ("CAT", "FISH", "MOON", "TREE"), ("17", "42", "58", "93")
_DISTINCT_SCENES = len(_COLOURS) * len(_WORDS) * len(_NUMBERS)


@dataclass(frozen=True)
class _Scene:
    """A square is there throughout. A word comes and goes, and a number appears half way and stays."""

    colour: str
    word: str
    number: str
    word_frames: range

    @classmethod
    def numbered(cls, n: int) -> "_Scene":
        # In every four scenes, each question's answer is once at each letter.
        word_start = 3 + 5 * n % 13
        return cls(
            tuple(_COLOURS)[n % 4],
            _WORDS[(n + 1 + n // 4) % 4],
            _NUMBERS[(n + 2 + 2 * (n // 4) + n // 16) % 4],
            range(word_start, word_start + 14),
        )


class Demo(Benchmark):
    def __init__(self, folder: Operational[Path] = Path("outputs/demo"), scenes: int = 4) -> None:
        require_range("benchmark.scenes", scenes, 1, _DISTINCT_SCENES)
        self._folder, self._scenes = Path(folder), scenes

    def info(self) -> BenchmarkInfo:
        return BenchmarkInfo(name="demo", protocol="vlmaxxing", is_demo=True)

    def items(self) -> Sequence[Item]:
        return [item for number in range(self._scenes) for item in self._items_of(number)]

    def prompt(self, item: Item, view: View) -> Prompt:
        return choice_prompt(item.question, item.options)

    def _items_of(self, number: int) -> Iterator[Item]:
        scene, path = _Scene.numbered(number), self._folder / f"scene-{number}-v{_DRAWING_VERSION}.mp4"
        if not path.exists():
            write_video(path, (_draw(scene, frame) for frame in range(_FRAMES)), _FPS)
        questions = {
            "colour": ("What color is the square?", tuple(_COLOURS), scene.colour),
            "word": ("Which word is written in the video?", _WORDS, scene.word),
            "number": ("Which number is written in the video?", _NUMBERS, scene.number),
        }
        for group, (question, options, answer) in questions.items():
            yield Item(
                item_id=f"demo:{number}:{group}",
                clip=Clip(path),
                video_id=f"scene-{number}",
                group=group,
                question=question,
                options=options,
                answer_index=options.index(answer),
            )


def _draw(scene: _Scene, frame: int) -> NDArray[np.uint8]:
    picture = Image.new("RGB", (_SIZE, _SIZE), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(size=130)
    pen.rectangle((30, 30, 250, 250), fill=_COLOURS[scene.colour])
    if frame in scene.word_frames:
        pen.text((_SIZE // 2, 390), scene.word, fill="black", font=font, anchor="mm")
    if frame >= _FRAMES // 2:
        pen.text((385, 140), scene.number, fill="black", font=font, anchor="mm")
    return np.asarray(picture)
