"""What the store shares, and what must miss it."""

import importlib
import shutil
import sys
from collections import Counter
from dataclasses import replace

import pytest

import vlmx
from tests.support.local_runs import QUESTIONS, ask, binding_of, forget_answers, moving_patch


@pytest.fixture
def clip(tmp_path):
    return moving_patch(tmp_path / "clip.mp4")


@pytest.fixture
def first_outcome(tiny_model, tmp_path, clip):
    def first(clip=clip, name=None, model=None, **settings):
        local = vlmx.LocalModel(name or tiny_model(), device="cpu", **model or {})
        return next(iter(ask(local, clip, tmp_path / "store", **{"frame_size": 128} | settings).values()))

    return first


def test_one_encode_and_one_prefill_an_arm_serve_every_question(tiny_model, tmp_path, clip):
    model, calls = vlmx.LocalModel(tiny_model(), device="cpu"), Counter()
    binding = binding_of(model)

    def count_prefills(_, __, keywords):
        calls["prefills"] += len(keywords.get("inputs_embeds", ()))

    with (
        binding.model.model.visual.merger.register_forward_hook(
            lambda _, __, out: calls.update(passes=1, blocks=len(out))
        ),
        binding.text_model.register_forward_pre_hook(count_prefills, with_kwargs=True),
    ):
        first, *further = ask(model, clip, tmp_path / "store", frame_size=128, feature_replay=False).values()
    assert calls == {"passes": 1, "blocks": 5 * 16, "prefills": 2}
    assert first.prediction.timing_s.vision > 0 and first.dense.timing_s.prefill > 0
    assert all(replace(o.prediction.timing_s, generate=0) == type(o.prediction.timing_s)() for o in further)
    assert not (tmp_path / "store").exists()


def test_a_warm_run_loads_no_weights_and_decodes_nothing(first_outcome, monkeypatch):
    cold = first_outcome()
    monkeypatch.setattr("vlmx.backends.local.loading.load_binding", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setattr("vlmx.video.decoder.Decoder.drawn", lambda *_, **__: pytest.fail("frames were decoded"))
    monkeypatch.setattr("vlmx.reuse.planner.block_scores", lambda *_, **__: pytest.fail("blocks were scored"))
    warm = first_outcome(planner=vlmx.BlockPlanner(max_age=99))  # other settings, but the same plan
    assert (cold.feature_cache_hit, cold.answer_cache_hit) == (False, False)
    assert (warm.feature_cache_hit, warm.answer_cache_hit) == (True, True)
    assert (warm.prediction.text, warm.dense.text) == (cold.prediction.text, cold.dense.text)


def test_frame_counts_share_frames(first_outcome):
    encoded = [first_outcome(frame_count=count).counts["frames_encoded"] for count in (1, 2, 4, 8)]
    assert encoded == [1, 1, 2, 4]


def test_copies_of_the_video_and_the_weights_hit(first_outcome, tiny_model, tmp_path, clip):
    first_outcome()
    weights, video = shutil.copytree(tiny_model(), tmp_path / "weights"), shutil.copy(clip.path, tmp_path / "copy.mp4")
    assert first_outcome(clip=vlmx.Clip(video), name=str(weights)).answer_cache_hit


@pytest.mark.parametrize("change", ["weights", "weights in place", "dtype", "input", "window", "frame size", "video"])
def test_features_miss_after_a_change(first_outcome, tiny_model, tmp_path, clip, change):
    weights = str(shutil.copytree(tiny_model(), tmp_path / "weights"))
    first_outcome(name=weights)
    if change == "weights in place":
        shutil.copy(f"{tiny_model(seed=1)}/model.safetensors", weights)
    elif change == "video":
        moving_patch(clip.path, seed=1)
    arguments = {
        "weights": {"name": tiny_model(seed=1)},
        "dtype": {"model": {"dtype": "bfloat16"}},
        "input": {"model": {"input": "video"}},
        "window": {"clip": replace(clip, start_s=0.9)},
        "frame size": {"frame_size": 96},
    }.get(change, {})
    outcome = first_outcome(**{"name": weights} | arguments)
    assert outcome.error is None
    assert (outcome.feature_cache_hit, outcome.answer_cache_hit) == (False, False)


@pytest.mark.parametrize(
    "arguments",
    [
        {"planner": vlmx.BlockPlanner(refresh_interval=2)},
        {"questions": [QUESTIONS[0] + " "]},
        {"prompt": lambda text: vlmx.Prompt(text, system="Be brief.")},
        {"max_tokens": 5},
        {"answer_mode": "option_logprobs"},
        {"control": "reversed"},
        {"task": "grounding"},
        {"model": {"thinking": True}},
    ],
)
def test_answers_miss_but_features_hit(first_outcome, arguments):
    first_outcome()
    outcome = first_outcome(**arguments)
    assert (outcome.feature_cache_hit, outcome.answer_cache_hit) == (True, False)


def test_damaged_entries_are_computed_again(first_outcome, tmp_path):
    sound = first_outcome(answer_mode="option_logprobs")
    forget_answers(tmp_path / "store")
    for path in (tmp_path / "store").glob("*/features/*/*"):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    mended = first_outcome(answer_mode="option_logprobs")
    assert not mended.feature_cache_hit
    assert mended.prediction.option_logprobs == sound.prediction.option_logprobs
    for path in (tmp_path / "store").glob("*/*/??/*"):
        path.write_bytes(path.read_bytes()[:5])
    assert first_outcome(answer_mode="option_logprobs").prediction.option_logprobs == sound.prediction.option_logprobs


@pytest.mark.parametrize("when", ["before loading", "after an answer"])
@pytest.mark.parametrize("in_place", [True, False])
def test_nothing_is_stored_under_the_name_of_replaced_weights(tiny_model, tmp_path, clip, when, in_place):
    folder, store = shutil.copytree(tiny_model(), tmp_path / "weights"), tmp_path / "store"
    model, other = vlmx.LocalModel(str(folder), device="cpu"), moving_patch(tmp_path / "other.mp4", seed=1)
    settings = {"frame_size": 64, "frame_count": 5, "answer_mode": "option_logprobs"}
    query = vlmx.Query(QUESTIONS[0], "", ("yes", "no", "maybe"), lambda _: vlmx.Prompt(QUESTIONS[0]))

    def put(seed):
        if not in_place:
            (folder / "model.safetensors").unlink()
        shutil.copy(f"{tiny_model(seed=seed)}/model.safetensors", folder)

    model.open(vlmx.Settings(feature_cache_dir=store, **settings), vlmx.BenchmarkInfo(name="test"), None)
    if when == "after an answer":
        list(model.answer(other, [query]))
    put(1)
    with pytest.raises(vlmx.UsageError, match=r"model\.safetensors changed during the run"):
        list(model.answer(clip, [query]))
    model.close()
    put(0)
    again = ask(model, clip, store, questions=QUESTIONS[:1], **settings)[QUESTIONS[0]]
    clean = ask(vlmx.LocalModel(tiny_model()), clip, tmp_path / "new", questions=QUESTIONS[:1], **settings)[
        QUESTIONS[0]
    ]
    assert (again.feature_cache_hit, again.answer_cache_hit) == (False, False)
    assert again.prediction.option_logprobs == pytest.approx(clean.prediction.option_logprobs, abs=1e-5)


def test_what_a_planner_remembers_does_not_outlive_its_code(first_outcome, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shares = []
    for every in (2, 4):
        (tmp_path / "every_nth.py").write_text(
            "import numpy, vlmx\nclass Mine(vlmx.Planner):\n    def plan(self, footage):\n"
            f"        steps = footage.remember('steps', lambda: numpy.arange(footage.step_count) % {every} == 0)\n"
            "        return numpy.broadcast_to(steps[:, None, None], (len(steps), 4, 4))\n"
        )
        monkeypatch.delitem(sys.modules, "every_nth", raising=False)
        shares.append(first_outcome(planner=importlib.import_module("every_nth").Mine()).reuse.fresh_share_by_frame)
    assert shares == [(1, 0, 1, 0, 1), (1, 0, 0, 0, 1)]
