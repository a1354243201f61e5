"""From logits to each turn's next token."""

from collections.abc import Sequence

import torch

from vlmx.backends.local.chat import Turn
from vlmx.backends.local.families.adapter import Adapter


class Chooser:
    def __init__(self, adapter: Adapter, turns: Sequence[Turn]) -> None:
        # Qwen2.5-VL ships a penalty, and `generate` applies it to greedy decoding too.
        self._penalty = float(adapter.model.generation_config.repetition_penalty or 1.0)
        self._turns, self._seen = turns, torch.zeros(0)

    def choose(self, numbers: list[int], logits: torch.Tensor) -> torch.Tensor:
        """`logits` is [turns that are still going, vocabulary], and `numbers` says which those are."""
        if self._penalty == 1:
            return logits.argmax(-1)
        if not len(self._seen):
            seen = torch.zeros((len(self._turns), logits.shape[1]), dtype=torch.bool)
            for row, turn in zip(seen, self._turns, strict=True):
                row[turn.prefix.token_ids] = row[turn.token_ids] = True
            self._seen = seen.to(logits.device)
        rows = torch.tensor(numbers).to(logits.device)
        penalised = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
        chosen = torch.where(self._seen[rows], penalised, logits).argmax(-1)
        self._seen[rows, chosen] = True
        return chosen
