"""Prompts that are given as embeddings."""

from typing import Any

import torch
from torch import Tensor

from outrider.loading.tensors import TensorReader
from outrider.runner.source import ModelSource

VOCABULARY_ROWS_AT_A_TIME = 4096


def checked_embeddings(given: Any, width: int) -> Tensor:
    """A float32 copy, as [tokens, width]."""
    if isinstance(given, Tensor) and given.ndim == 3 and len(given) == 1:
        given = given[0]
    if not (
        isinstance(given, Tensor) and given.is_floating_point() and given.shape[1:] == (width,)
    ):
        found = f"shape {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        raise ValueError(
            f"prompt_embeds: expected floats of shape [tokens, {width}] (given {found})"
        )
    if not given.isfinite().all():
        raise ValueError("prompt_embeds: some values are not finite")
    return given.detach().to("cpu", torch.float32, copy=True).contiguous()


def nearest_tokens(embeddings: Tensor, source: ModelSource) -> list[int]:
    """For what cannot do without token ids: routing by token, and the repetition penalty."""
    [(name, shape)] = source.declare().embedding.whole.shapes().items()
    table, candidates = TensorReader(source.index).read(name, shape), []
    for rows in table.split(VOCABULARY_ROWS_AT_A_TIME):
        candidates.append(torch.cdist(embeddings, rows.float()).min(dim=1))
    distances, ids = (torch.stack(each) for each in zip(*candidates))
    piece = distances.argmin(0)
    return (piece * VOCABULARY_ROWS_AT_A_TIME + ids.gather(0, piece[None])[0]).tolist()
