"""A request as the model's chat text, and generated tokens as a reply."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmx.backends.local.model import InputFormat
from vlmx.backends.mlx.loading import Loaded
from vlmx.backends.stages.controls import frame_label
from vlmx.backends.stages.model import Reply, Request
from vlmx.backends.transcript import transcript
from vlmx.core.errors import ItemError, UsageError

_THOUGHT_OPENING = "<think>"


def chat_text(loaded: Loaded, format: InputFormat, request: Request) -> str:
    """The whole prompt, with one placeholder an image or video."""
    from mlx_vlm.prompt_utils import MODEL_CONFIG, apply_chat_template, get_chat_template

    prompt, processor, times_s = request.prompt, loaded.processor, request.shown.view.frame_times_s
    for token in (getattr(processor, f"{kind}_token", None) for kind in ("image", "video")):
        if token and any(str(token) in words for words in (prompt.text, prompt.system or "", prompt.reply_prefix)):
            raise ItemError(f"The prompt holds {token}, which this model reads as a picture. Remove it.")
    messages = [{"role": "user", "content": [*_visual_parts(loaded, format, times_s), _text_part(prompt.text)]}]
    if prompt.system is not None:
        messages.insert(0, {"role": "system", "content": [_text_part(prompt.system)]})
    text: Any
    # mlx-vlm knows the form of message that a listed model's template takes. For any other it would drop the frames.
    if format.is_generic and loaded.model.config.model_type.lower() in MODEL_CONFIG:
        text = apply_chat_template(
            processor, loaded.model.config, messages, num_images=len(times_s), enable_thinking=format.thinking
        )
    else:
        text = get_chat_template(processor, messages, add_generation_prompt=True, enable_thinking=format.thinking)
    if _opens_thought(text) and not format.thinking:
        raise UsageError("This model's chat template always thinks. Set model.thinking=true, or use its Instruct twin.")
    if format.thinking and prompt.reply_prefix:
        raise UsageError(
            "This protocol begins the model's reply, which leaves no room for model.thinking=true. "
            "Turn thinking off, or choose another benchmark.protocol."
        )
    return str(text) + prompt.reply_prefix


def check_length(loaded: Loaded, prompt_length: int, request: Request) -> None:
    limit = getattr(getattr(loaded.model.config, "text_config", None), "max_position_embeddings", None) or math.inf
    if prompt_length + request.max_tokens > limit:
        raise ItemError(
            f"The prompt's {prompt_length} tokens and {request.max_tokens} of reply pass the model's context of "
            f"{limit}. Take fewer or smaller frames, or lower max_tokens."
        )


def require_finite(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(logits).all():
        raise ItemError("The model's logits are not finite, as after an overflow. Use weights converted to bfloat16.")
    return logits


def placeholder_ids(loaded: Loaded) -> set[int]:
    named = (
        getattr(loaded.model.config, key, None) for key in ("image_token_id", "image_token_index", "video_token_id")
    )
    return {token_id for token_id in named if token_id is not None}


def as_reply(
    loaded: Loaded,
    request: Request,
    text: str,
    prompt_ids: NDArray[Any],
    new_ids: list[int],
    logits: NDArray[np.float32],
) -> Reply:
    """`text` is the chat text, and `logits` are the first new token's."""
    counts = {"prompt_tokens": prompt_ids.size, "completion_tokens": len(new_ids)}
    details = transcript(loaded.tokenizer, prompt_ids, placeholder_ids(loaded))
    reply = partial(Reply, counts=counts, details=details, first_logits=logits if request.wants_logits else None)
    if request.labels:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        by_label = tuple(float(np.logaddexp.reduce(logprobs[_label_ids(loaded, label)])) for label in request.labels)
        best = request.labels[int(np.argmax(by_label))]
        return reply(text=best, option_logprobs=by_label)
    said = loaded.tokenizer.decode(new_ids, skip_special_tokens=True).strip()
    if _opens_thought(text):
        said = f"{_THOUGHT_OPENING}\n{said}"  # or a thought that was cut short would be read as the answer
    return reply(text=said, truncated=not loaded.is_stop(new_ids[-1]))


def _visual_parts(loaded: Loaded, format: InputFormat, times_s: tuple[float, ...]) -> list[dict[str, Any]]:
    if not (format.as_video and times_s):
        labelled = ([_text_part(frame_label(time_s))] * format.tell_times + [{"type": "image"}] for time_s in times_s)
        return [part for parts in labelled for part in parts]
    # Qwen2.5-VL's video has no timestamps: its positions advance from 0 by one fixed gap.
    misstated = np.abs(np.array(times_s) - np.linspace(0, times_s[-1] - times_s[0], len(times_s))).max() >= 0.5
    in_words = f"The frames of this video are at {', '.join(f'{time_s:.1f}' for time_s in times_s)} seconds.\n"
    is_needed = format.tell_times and misstated and loaded.model.config.model_type == "qwen2_5_vl"
    return [_text_part(in_words)] * bool(is_needed) + [{"type": "video"}]


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _opens_thought(text: str) -> bool:
    return text.rstrip().endswith(_THOUGHT_OPENING)


def _label_ids(loaded: Loaded, label: str) -> list[int]:
    """The tokens that begin a reply with this label: templates differ in whether a space comes first."""
    spellings = (loaded.tokenizer.encode(spelling, add_special_tokens=False) for spelling in (label, f" {label}"))
    if not (ids := sorted({tokens[0] for tokens in spellings if len(tokens) == 1})):
        raise ItemError(f"Option {label} is not one token for this model. Use answer_mode=generation.")
    return ids
