"""A backend written against vlmx 0.1. The folders beside it were stopped by that release; never edit them."""

from pathlib import Path

import vlmx

ASKED = []


class Letter(vlmx.Backend):
    def __init__(self, letter: str = "A", device: str = "cpu"):
        self.reply, self.device = letter, device

    def open(self, settings, benchmark, planner):
        return vlmx.BackendInfo()

    def answer(self, clip, queries):
        Path("stop").touch()
        for query in queries:
            ASKED.append(query.item_id)
            prompt, prediction = query.prompt(vlmx.View((0.0,), 1.0)), vlmx.Prediction(self.reply)
            yield vlmx.Outcome(item_id=query.item_id, prompt=prompt, frame_times_s=(0.0,), prediction=prediction)
