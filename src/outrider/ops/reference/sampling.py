"""Keyed sampling: the Gumbel-max trick, with noise that is a hash of (key, token id)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def sample(logits: Tensor, draw: np.void) -> int:
    """Filters keep every token that ties with the last one kept. Ties go to the lower id."""
    if draw["temperature"] == 0:
        return int(logits.argmax())
    scores = (logits.cpu().double() - float(logits.max())) / float(draw["temperature"])
    ranked = scores.exp().sort(descending=True).values
    ranked = ranked[ranked >= float(draw["min_p"])]
    if 0 < draw["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[draw["top_k"] - 1]]
    if draw["top_p"] < 1:
        ranked = ranked[ranked.cumsum(0) - ranked < float(draw["top_p"]) * ranked.sum()]
    noise = -(-torch.from_numpy(keyed_uniforms(draw["key"], np.arange(len(logits)))).log()).log()
    return int(torch.where(scores.exp() >= ranked[-1], scores + noise, -torch.inf).argmax())


def keyed_uniforms(key: np.uint64, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """SplitMix64. Adding 0.5 keeps the results off 0 and 1, where the noise would be infinite."""
    x = key + tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return ((x >> 41) + 0.5) / 2**23
