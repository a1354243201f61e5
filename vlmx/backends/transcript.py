"""The prompt that a model in this process read, written back from its tokens for the row."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def transcript(tokenizer: Any, token_ids: ArrayLike, placeholder_ids: Collection[int]) -> dict[str, str]:
    """As a reply's details. Each run of visual tokens is written once with its count, as `[<image> x 64]`."""
    ids = np.asarray(token_ids).ravel()
    if ids.min() < 0:  # a processor's own mark for a picture, which is no token
        return {}
    is_visual = np.isin(ids, list(placeholder_ids))
    starts = np.flatnonzero(~is_visual | (np.diff(ids, prepend=-1) != 0))
    counts = iter(np.diff(starts, append=len(ids))[is_visual[starts]].tolist())

    def decoded(some: list[int]) -> str:
        return str(tokenizer.decode(some, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    text = decoded(ids[starts].tolist())
    # Some models' placeholders lie beyond their tokenizer's words, and so leave no text to count.
    if names := [name for each in np.unique(ids[is_visual]).tolist() if (name := decoded([each]))]:
        text = re.sub("|".join(map(re.escape, names)), lambda name: f"[{name[0]} x {next(counts, 1)}]", text)
    return {"chat_text": text}
