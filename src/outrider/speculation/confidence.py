"""How sure a drafter is of a token that it has drawn."""

import numpy as np
from torch import Tensor

from outrider.ops.reference.sampling import keyed_uniforms
from outrider.sampling.sampler import Draw

REACH = 6  # in logits; a token further behind is no rival


def confidence(row: Tensor, token: int, draw: Draw) -> float:
    """The target adds the same noise to logits that differ a little from the drafter's. If they
    differ by Gumbel noise of their own, a token holds with its softmax among the noisy logits."""
    key, temperature, *_ = draw
    logits = row.cpu().numpy()
    if not np.isfinite(logits[token]):
        return 0.0
    rivals = np.flatnonzero(logits >= logits[token] - REACH)
    scores = logits[rivals].astype(np.float64)
    if temperature:
        scores -= temperature * np.log(-np.log(keyed_uniforms(np.uint64(key), rivals)))
    behind = np.minimum(scores - scores[np.searchsorted(rivals, token)], 0)  # filters took the rest
    return float(1 / np.exp(behind).sum())
