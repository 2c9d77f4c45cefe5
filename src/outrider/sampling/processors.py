"""What changes a row of logits before it is sampled."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.spans import BIAS, NewRequest


def edits_logits(request: NewRequest) -> bool:
    params = request.params
    penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return bool(request.biases or params.min_tokens or penalty)


def edit_logits(row: Tensor, request: NewRequest, history: NDArray[np.int64]) -> None:
    """`history` is every token before the one to be sampled, drafts included."""
    params, vocabulary = request.params, len(row)
    generated = history[request.prompt_length :]
    # A drafter's vocabulary may end before the target's, hence the bounds.
    if request.biases:
        biases = np.frombuffer(request.biases, BIAS)
        biases = biases[biases["token"] < vocabulary]
        if row.is_cpu:  # PyTorch would wake its own threads
            row.numpy()[biases["token"]] += biases["bias"]
        else:
            row[biases["token"].tolist()] += row.new_tensor(biases["bias"].copy())
    if params.repetition_penalty != 1:
        seen, _ = _count(history, row)
        logits, penalty = row[seen], params.repetition_penalty
        row[seen] = torch.where(logits > 0, logits / penalty, logits * penalty)
    if params.presence_penalty or params.frequency_penalty:
        seen, counts = _count(generated, row)
        row[seen] -= counts * params.frequency_penalty + params.presence_penalty
    if len(generated) < params.min_tokens:
        row[[token for token in request.stop_ids if token < vocabulary]] = -torch.inf


def mask_logits(row: Tensor, allowed: NDArray[np.bool_]) -> None:
    """Comes after the edits, which leave -inf as it is, so that a grammar outranks min_tokens."""
    forbidden = np.ones(len(row), np.bool_)
    forbidden[: len(allowed)] = ~allowed[: len(row)]
    if row.is_cpu:  # PyTorch would wake its own threads, on the backend's cores
        np.putmask(row.numpy(), forbidden, -np.inf)
        nothing_left = row.numpy().max() == -np.inf
    else:
        row.masked_fill_(torch.from_numpy(forbidden).to(row.device), -torch.inf)
        nothing_left = row.max() == -torch.inf
    if nothing_left:
        row[np.flatnonzero(~forbidden).tolist()] = 0


def _count(tokens: NDArray[np.int64], row: Tensor) -> tuple[Tensor, Tensor]:
    counts = np.bincount(tokens)[: len(row)]
    seen = np.flatnonzero(counts)
    return torch.from_numpy(seen).to(row.device), torch.from_numpy(counts[seen]).to(row)
