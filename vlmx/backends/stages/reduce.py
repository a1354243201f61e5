"""Visuals in, the same with fewer tokens kept out, where the run has a reducer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from vlmx.backends.device import out_of_memory_as_item_error, timed
from vlmx.backends.stages.encode import Visuals
from vlmx.backends.stages.model import Request
from vlmx.backends.stages.records import Sight
from vlmx.core.errors import UsageError
from vlmx.core.records import Timing, Visual
from vlmx.core.reducer import Reducer


def reduce(requests: Mapping[Request, Sight], visuals: Visuals) -> Visuals:
    reduced = dict(visuals)
    for sight in dict.fromkeys(requests.values()):
        if sight.reducer is not None and isinstance(visual := visuals[sight.key], Visual):
            try:
                reduced[sight.key] = replace(visual, kept=_kept(sight, sight.reducer, visual))
            except Exception as error:
                reduced[sight.key] = error
    return reduced


def _kept(sight: Sight, reducer: Reducer, visual: Visual) -> np.ndarray:
    import torch

    setup, timing = sight.clip.setup, Timing()
    with out_of_memory_as_item_error(setup.device), timed(timing, "plan", setup.device if setup.is_timed else "cpu"):
        # A reducer is written once, in torch, whichever library the model runs on.
        embeddings = getattr(setup.encoder, "as_torch", lambda array: array)(visual.embeddings)
        with torch.inference_mode():
            given = reducer.keep(replace(visual, embeddings=embeddings, kept=visual.kept.copy()))
        kept = np.array(given.cpu().numpy() if torch.is_tensor(given) else given)
    if kept.shape != visual.kept.shape or kept.dtype != bool or not kept.any():
        raise UsageError(
            f"{type(reducer).__name__}.keep gave {kept.dtype} of shape {kept.shape}. "
            f"It must give bool of shape {visual.kept.shape}, with at least one token kept."
        )
    for payer in sight.payers:
        payer.plan += timing.plan
    return kept
