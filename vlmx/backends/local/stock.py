"""transformers' own processor and `generate`, on pixels: the reference that our own path is held to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from vlmx.backends.device import out_of_memory_as_item_error, timed
from vlmx.backends.local.model import Placement
from vlmx.backends.stages.controls import Shown
from vlmx.backends.stages.model import Reply, Request
from vlmx.core.records import Timing, Visual
from vlmx.store.disk import content_key

if TYPE_CHECKING:
    import torch

    from vlmx.backends.local.families.adapter import Adapter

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

        adapter, timing = self._placement.adapter(), Timing()
        with timed(timing, "generate"):
            text = chat.chat_text(adapter, request)
            inputs = adapter.stock_inputs(text, request.shown)
            token_ids = inputs["input_ids"][0]
            chat.check_length(adapter, len(token_ids), request)
            new_ids, logits = _generate(adapter, inputs, request.max_tokens)
        if not logits.isfinite().all():
            raise chat.not_finite()
        if request.wants_logits and request.visual_key not in tolerances:
            tolerances[request.visual_key] = _tolerance(adapter, inputs, logits[0])
        self._placement.checkpoint.watch.require_unchanged()
        done = chat.Completion(new_ids, logits[0].cpu().numpy())
        visual_tokens = int((token_ids == adapter.processor.tokenizer.convert_tokens_to_ids(adapter.placeholder)).sum())
        reply = chat.as_reply(adapter, request, chat.opens_thought(text), done, len(token_ids))
        return replace(reply, timing=timing, visual_tokens=visual_tokens, tolerance=tolerances.get(request.visual_key))


def _generate(adapter: "Adapter", inputs: Mapping[str, Any], max_tokens: int) -> tuple[list[int], "torch.Tensor"]:
    """The new tokens, and their logits as [tokens, vocabulary]."""
    import torch

    output = adapter.model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        eos_token_id=sorted(adapter.stop_ids),
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits).float()


def _tolerance(adapter: "Adapter", inputs: Mapping[str, Any], logits: "torch.Tensor") -> float:
    """In half precision, a multiple of what rounding does to this very model on this very input.

    That is measured by moving each pixel and each word's embedding by one rounding, and making the same call again.
    """
    import torch

    if (dtype := adapter.model.dtype) == torch.float32:
        return _FLOAT32_TOLERANCE["cpu" if adapter.device.type == "cpu" else "accelerator"]
    draws, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def nudged(values: torch.Tensor) -> torch.Tensor:
        factors = 1 + step * (2 * torch.rand(values.shape, generator=draws) - 1)
        return (values * factors.to(values.device)).to(values.dtype)

    given = {name: nudged(value) if name.startswith("pixel_values") else value for name, value in inputs.items()}
    with adapter.model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: nudged(embeddings)):
        moved = float((_generate(adapter, given, 1)[1][0] - logits).abs().max())
    return _ROUNDINGS_ALLOWED * max(moved, step * float(logits.abs().max()))
