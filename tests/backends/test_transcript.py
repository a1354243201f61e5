"""A row's `chat_text`, from the generators that tests/analysis/test_item.py leaves out."""

import re

import mlx.core as mx
import pytest
import transformers

from tests.support.local_runs import ask, moving_patch
from tests.support.tiny_mlx import convert
from vlmx.backends.local.any_model import HfModel
from vlmx.backends.mlx.backend import MlxModel

_RUN = re.compile(r"\[(<[^ ]+>) x (\d+)\]")


@pytest.fixture
def uncompiled():
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.mark.parametrize(
    ("kind", "family", "input"),
    [(HfModel, "internvl", "video"), (MlxModel, "qwen3_vl", "video"), (MlxModel, "gemma3", "images")],
)
def test_it_spells_out_to_the_tokens_that_were_read(tiny_model, tmp_path, uncompiled, kind, family, input):
    folder = tiny_model(family) if kind is HfModel else str(convert(tiny_model(family), tmp_path / "mlx"))
    clip, settings = moving_patch(tmp_path / "clip.mp4", size=64), {"frame_count": 4, "frame_size": 64, "max_tokens": 1}
    outcome = ask(kind(folder, input=input), clip, tmp_path, questions=["Why?"], cache_mode="dense", **settings)["Why?"]
    text, tokenizer = outcome.details["chat_text"], transformers.AutoTokenizer.from_pretrained(tiny_model(family))
    assert "Why?<|im_end|>" in text
    assert sum(int(count) for _, count in _RUN.findall(text)) == outcome.prediction.visual_tokens > 0
    spelled = _RUN.sub(lambda run: run[1] * int(run[2]), text)
    assert len(tokenizer.encode(spelled, add_special_tokens=False)) == outcome.counts["prompt_tokens"]
