"""transformers' own processor and `generate`, on pixels: the reference that our own path is held to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vlmx.backends.device import out_of_memory_as_item_error, timed
from vlmx.backends.local.model import Placement
from vlmx.backends.stages.controls import Shown
from vlmx.backends.stages.model import Decoding, Reply, Request
from vlmx.core.records import Timing, Visual
from vlmx.store.disk import content_key

if TYPE_CHECKING:
    import torch

    from vlmx.backends.local.families.binding import Binding

_FLOAT32_TOLERANCE = {"cpu": 2e-3, "accelerator": 5e-2}  # a GPU may convolve in TF32
_ROUNDINGS_ALLOWED = 3


class StockGenerator:
    """One request at a time. It cannot be timed in parts, so all of it counts as `generate`."""

    is_replayable = True

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.key = content_key("stock", placement.key, asdict(placement.format))

    def generate(
        self, requests: Sequence[Request], visuals: Mapping[str, Visual | Shown], *, is_timed: bool
    ) -> Iterator[tuple[Request, Reply | Exception]]:
        tolerances: dict[str, float] = {}
        for request in requests:
            shown = visuals[request.visual_key]
            assert isinstance(shown, Shown)
            try:
                with out_of_memory_as_item_error(self._placement.device):
                    result: Reply | Exception = self._reply(replace(request, shown=shown), tolerances)
            except Exception as error:
                result = error
            yield request, result

    def _reply(self, request: Request, tolerances: dict[str, float]) -> Reply:
        from vlmx.backends.local import chat

        binding, timing = self._placement.binding(), Timing()
        with timed(timing, "generate"):
            text = chat.chat_text(binding, request)
            inputs = binding.stock_inputs(text, request.shown, _metadata(request.shown))
            token_ids = inputs["input_ids"][0]
            chat.check_length(binding, len(token_ids), request)
            new_ids, logits = _generate(binding, inputs, request.max_tokens, request.decoding)
        if not logits.isfinite().all():
            raise chat.not_finite()
        if request.wants_logits and request.visual_key not in tolerances:
            tolerances[request.visual_key] = _tolerance(binding, inputs, logits[0])
        self._placement.checkpoint.watch.require_unchanged()
        done = chat.Completion(new_ids, logits[0].cpu().numpy())
        visual_tokens = int((token_ids == binding.processor.tokenizer.convert_tokens_to_ids(binding.placeholder)).sum())
        reply = chat.as_reply(binding, request, chat.opens_thought(text), done, len(token_ids))
        return replace(reply, timing=timing, visual_tokens=visual_tokens, tolerance=tolerances.get(request.visual_key))


def _metadata(shown: Shown) -> Any:
    """As transformers documents it, from the window and the times. Our own path's numbering is under test, so only a
    video whose rate varies, which has no documented form, borrows it."""
    from transformers.video_utils import VideoMetadata

    fps, clip, total = shown.numbering.fps, shown.clip, shown.numbering.total
    if clip is not None and shown.numbering.is_the_videos_own:
        times_s = np.arange(round(shown.duration_s * fps)) / fps
        start_s, end_s = clip.start_s or 0.0, np.inf if clip.end_s is None else clip.end_s
        is_inside = [
            (max(low, start_s) - 1e-6 <= times_s) & (times_s <= min(high, end_s) + 1e-6)
            for low, high in clip.focus_s or [(start_s, end_s)]
        ]
        total = max(1, int(np.any(is_inside, axis=0).sum()))
    numbers = [round(time_s * fps) for time_s in shown.view.frame_times_s]
    return VideoMetadata(total_num_frames=total, fps=fps, duration=shown.duration_s, frames_indices=numbers)


def _rules(decoding: Decoding, prompt_length: int) -> list[Any]:
    """transformers' own steps where it has them. The draws are ours, so that both arms get the same."""
    import torch
    import transformers

    from vlmx.backends.local.choosing import draws

    def presence(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores - torch.zeros_like(scores).scatter(1, token_ids[:, prompt_length:], decoding.presence_penalty)

    def draw(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores + draws([decoding.seed or 0], token_ids.shape[1] - prompt_length, scores)

    if not decoding.temperature:
        return [presence]
    top_k = [transformers.TopKLogitsWarper(decoding.top_k)] if decoding.top_k else []
    top_p = [transformers.TopPLogitsWarper(decoding.top_p)] if decoding.top_p else []
    return [presence, transformers.TemperatureLogitsWarper(float(decoding.temperature)), *top_k, *top_p, draw]


def _generate(
    binding: "Binding", inputs: Mapping[str, Any], max_tokens: int, decoding: Decoding
) -> tuple[list[int], "torch.Tensor"]:
    """The new tokens, and their logits as [tokens, vocabulary]."""
    import torch
    import transformers

    output = binding.model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=float(decoding.repetition_penalty or binding.repetition_penalty),
        logits_processor=transformers.LogitsProcessorList(_rules(decoding, inputs["input_ids"].shape[1])),
        use_cache=True,
        eos_token_id=sorted(binding.stop_ids),
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits).float()


def _tolerance(binding: "Binding", inputs: Mapping[str, Any], logits: "torch.Tensor") -> float:
    """In half precision, a multiple of what rounding does to this very model on this very input.

    That is measured by moving each pixel and each word's embedding by one rounding, and making the same call again.
    """
    import torch

    if (dtype := binding.model.dtype) == torch.float32:
        return _FLOAT32_TOLERANCE["cpu" if binding.device.type == "cpu" else "accelerator"]
    draws, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def nudged(values: torch.Tensor) -> torch.Tensor:
        factors = 1 + step * (2 * torch.rand(values.shape, generator=draws) - 1)
        return (values * factors.to(values.device)).to(values.dtype)

    given = {name: nudged(value) if name.startswith("pixel_values") else value for name, value in inputs.items()}
    with binding.model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: nudged(embeddings)):
        moved = float((_generate(binding, given, 1, Decoding())[1][0] - logits).abs().max())
    return _ROUNDINGS_ALLOWED * max(moved, step * float(logits.abs().max()))
