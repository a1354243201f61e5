"""A request as tokens, cut after the last visual one, and generated tokens as a reply."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlmx.backends.local.families.binding import Binding, StockBinding
from vlmx.backends.stages.controls import Shown
from vlmx.backends.stages.model import Reply, Request
from vlmx.core.errors import ItemError, UsageError
from vlmx.core.records import Visual

_THOUGHT_OPENING = "<think>"


@dataclass(frozen=True, eq=False)
class Prefix:
    """The prompt up to its last visual token. The cut never depends on the other questions, so no answer does."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], or [3, tokens] for time, row and column
    is_visual: torch.Tensor  # [tokens]
    visual: Visual | None
    next_position: int

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def visual_tokens(self) -> int:
        return int(self.is_visual.sum())


@dataclass(frozen=True, eq=False)
class Turn:
    request: Request
    prefix: Prefix
    token_ids: list[int]
    """The rest of the prompt."""
    is_thinking: bool


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    first_logits: NDArray[np.float32] | None
    """Only for a request that needs them."""


class Tokeniser:
    """Requests that agree up to the last visual token get the same `Prefix` object."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._tokenizer = binding, binding.processor.tokenizer
        self._prefixes: dict[tuple[str, str], Prefix] = {}
        nothing = torch.zeros(0, dtype=torch.long)
        self._no_prefix = Prefix(nothing, nothing, nothing.bool(), None, 0)

    def turn(self, request: Request, visual: Visual | Shown) -> Turn:
        binding, shown = self._binding, request.shown
        text = chat_text(binding, request)
        if isinstance(visual, Shown):
            prefix, token_ids = self._no_prefix, self._tokenizer(text)["input_ids"]
        else:
            # A placeholder is a special token, so no token spans the cut.
            head, placeholder, rest = binding.expanded(text, shown).rpartition(binding.placeholder)
            if (request.visual_key, head) not in self._prefixes:
                self._prefixes[request.visual_key, head] = self._prefix(head + placeholder, shown, visual)
            prefix = self._prefixes[request.visual_key, head]
            token_ids = self._tokenizer(rest, add_special_tokens=False)["input_ids"]
        check_length(binding, len(prefix) + len(token_ids), request)
        for label in request.labels:
            _label_ids(self._tokenizer, label)
        return Turn(request, prefix, token_ids, opens_thought(text))

    def _prefix(self, text: str, shown: Shown, visual: Visual) -> Prefix:
        token_ids = torch.tensor(self._tokenizer(text)["input_ids"])
        positions = self._binding.positions(token_ids, shown)
        is_visual = token_ids == self._tokenizer.convert_tokens_to_ids(self._binding.placeholder)
        if int(is_visual.sum()) != visual.kept.size:
            raise UsageError(
                f"This model's prompt has room for {int(is_visual.sum())} visual tokens, and its tower gives "
                f"{visual.kept.size}. Check that its processor and chat template belong to its weights."
            )
        is_kept = torch.ones_like(is_visual).masked_scatter(is_visual, torch.from_numpy(visual.kept.ravel()))
        return Prefix(token_ids[is_kept], positions[..., is_kept], is_visual[is_kept], visual, int(positions.max()) + 1)


def chat_text(binding: StockBinding, request: Request) -> str:
    text = binding.chat_text(request.prompt, request.shown)
    if opens_thought(text) and not binding.format.thinking:
        raise UsageError("This model's chat template always thinks. Set model.thinking=true, or use its Instruct twin.")
    if binding.format.thinking and request.prompt.reply_prefix:
        raise UsageError(
            "This protocol begins the model's reply, which leaves no room for model.thinking=true. "
            "Turn thinking off, or choose another benchmark.protocol."
        )
    return text


def as_reply(binding: StockBinding, request: Request, is_thinking: bool, done: Completion, prompt_length: int) -> Reply:
    tokenizer, logits = binding.processor.tokenizer, done.first_logits if request.wants_logits else None
    counts = {"prompt_tokens": prompt_length, "completion_tokens": len(done.token_ids)}
    if request.labels:
        logprobs = torch.from_numpy(done.first_logits).log_softmax(-1)
        by_option = tuple(float(logprobs[_label_ids(tokenizer, label)].logsumexp(0)) for label in request.labels)
        best = request.labels[int(np.argmax(by_option))]
        return Reply(text=best, option_logprobs=by_option, counts=counts, first_logits=logits)
    text = tokenizer.decode(done.token_ids, skip_special_tokens=True).strip()
    if is_thinking:
        text = f"{_THOUGHT_OPENING}\n{text}"  # or a thought that was cut short would be read as the answer
    return Reply(text=text, truncated=done.token_ids[-1] not in binding.stop_ids, counts=counts, first_logits=logits)


def opens_thought(chat_text: str) -> bool:
    return chat_text.rstrip().endswith(_THOUGHT_OPENING)


def check_length(binding: StockBinding, prompt_length: int, request: Request) -> None:
    limit = getattr(binding.model.config.get_text_config(), "max_position_embeddings", math.inf)
    if prompt_length + request.max_tokens > limit:
        raise ItemError(
            f"The prompt's {prompt_length} tokens and {request.max_tokens} of reply pass the model's context of "
            f"{limit}. Take fewer or smaller frames, or lower max_tokens."
        )


def not_finite() -> ItemError:
    return ItemError("The model's logits are not finite, as after an overflow. Use model.dtype=bfloat16 or float32.")


def _label_ids(tokenizer: Any, label: str) -> list[int]:
    """The tokens that begin a reply with this label: templates differ in whether a space comes first."""
    spellings = (tokenizer.encode(spelling, add_special_tokens=False) for spelling in (label, f" {label}"))
    ids = sorted({tokens[0] for tokens in spellings if len(tokens) == 1})
    if not ids:
        raise ItemError(f"Option {label} is not one token for this model. Use answer_mode=generation.")
    return ids
