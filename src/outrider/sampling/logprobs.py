"""Logprobs, from a row of raw logits."""

import numpy as np
from torch import Tensor

from outrider.ops.interface import Ops
from outrider.outputs import Logprob, TokenLogprobs


def log_softmax(ops: Ops, logits: Tensor) -> np.ndarray:
    """A copy on the host. NumPy does this on one thread, and so leaves the backend's cores be."""
    return logits.cpu().numpy() - ops.log_sum_exp(logits).cpu().numpy()[:, None]


def report(row: np.ndarray, token: int, alternatives: int) -> TokenLogprobs:
    entries = {token: Logprob(float(row[token]), int(np.count_nonzero(row > row[token])) + 1)}
    if count := min(alternatives, len(row)):
        contenders = np.flatnonzero(row >= np.partition(row, -count)[-count])
        likeliest = contenders[np.argsort(-row[contenders], kind="stable")[:count]]
        for rank, other in enumerate(likeliest.tolist(), start=1):
            entries[other] = Logprob(float(row[other]), rank)
    return entries
