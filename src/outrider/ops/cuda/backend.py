"""Hands each op to its kernel. On the device "cpu", Triton's interpreter runs them."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops import OLDEST_CAPABILITY
from outrider.ops.cuda import (
    attention,
    elementwise,
    experts,
    hyper,
    indexer,
    linear,
    recurrence,
    row_attention,
    row_cache,
    rows,
    sampling,
    weights,
)
from outrider.ops.cuda.graphs import Graphs, Recorder
from outrider.ops.cuda.target import Target
from outrider.ops.interface import Forward, Ops
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import Activation, Attended, KVStorage, Matrix, RowStorage, Softmax
from outrider.quant.quantize import quantize
from outrider.quant.quantized import Quantized
from outrider.quant.stored import Stored, by_rows, concatenate

QUANTIZED_ROWS_AT_A_TIME = 4096  # bounds the float32 temporaries

P = ParamSpec("P")
R = TypeVar("R")


def _targeted(op: Callable[Concatenate[Target, P], R]) -> Callable[Concatenate["CudaOps", P], R]:
    def method(self: "CudaOps", /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return op(self.target, *arguments, **keywords)

    return method


class CudaOps(Ops):
    name = "cuda"
    target = Target()

    # These need nothing from the instance but its target.
    stack = staticmethod(weights.stack)
    embed = _targeted(weights.embed)
    take_rows = _targeted(rows.gather)
    _place = _targeted(rows.place)
    _elementwise = staticmethod(elementwise.elementwise)
    rotate_and_store = _targeted(attention.rotate_and_store)
    route = staticmethod(experts.route)
    combine = _targeted(experts.combine)
    routed_linear = _targeted(linear.routed_linear)
    linear = _targeted(linear.linear)
    store_rows = staticmethod(row_cache.store_rows)
    keep_rows = staticmethod(row_cache.keep_rows)
    convolve = staticmethod(recurrence.convolve)
    recur = staticmethod(recurrence.recur)
    ungroup = staticmethod(indexer.ungroup)
    compress = staticmethod(row_cache.compress)
    hyper_gates = staticmethod(hyper.hyper_gates)
    hyper_merge = staticmethod(hyper.hyper_merge)
    sample_on_device = _targeted(sampling.sample)
    log_sum_exp = _targeted(sampling.log_sum_exp)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._packs_on = device  # where weights are quantised and their bits rearranged
        self._recorder: Recorder | None = None
        self.programs = 1  # how many Triton programs it takes to fill the device
        if device.type != "cpu":
            self._open_card()

    def _open_card(self) -> None:
        gpu = torch.cuda.get_device_properties(self.device)
        if gpu.major < OLDEST_CAPABILITY:
            raise ValueError(
                f"backend 'cuda' needs compute capability {OLDEST_CAPABILITY}.0, but "
                f"{gpu.name} has {gpu.major}.{gpu.minor}; use backend 'reference'"
            )
        self._recorder = Recorder(self.device)
        self.programs = 2 * gpu.multi_processor_count

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        pieces = weight.split(QUANTIZED_ROWS_AT_A_TIME)
        parts = [quantize(piece.to(self._packs_on), bits) for piece in pieces]
        codes, scales = [part.codes for part in parts], [part.scales for part in parts]
        return Quantized(torch.cat(codes), torch.cat(scales), bits, weight.shape[1])

    def pack_parts(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        weight = concatenate([by_rows(part).to(self._packs_on) for part in parts])
        return weights.pack(weight, bias, activation, self.device)

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Attention computes in the cache's type, and its result goes straight into a product."""
        return weights

    def capture(self, forward: Forward, full: Batch) -> Forward:
        return Graphs(forward, full, self._recorder)

    def host(self, op: Callable[..., None], *tensors: Tensor) -> None:
        if self._recorder and self._recorder.is_capturing:
            self._recorder.pause_for(op, tensors)
        else:
            op(*tensors)

    def attend(
        self,
        queries: Tensor,
        cache: KVStorage,
        batch: Batch,
        softmax: Softmax,
        shard: Shard = WHOLE,
    ) -> Attended:
        return attention.attend(self.target, queries, cache, batch, softmax, shard, self.programs)

    def select_top(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: RowStorage,
        count: int,
        batch: Batch,
        block: int = 0,
    ) -> Tensor:
        arguments = (queries, weights, keys, count, batch, block)
        return indexer.select_top(self.target, *arguments, self.programs)

    def attend_rows(
        self,
        queries: Tensor,
        batch: Batch,
        softmax: Softmax,
        value_width: int,
        recent: RowStorage | None = None,
        entries: RowStorage | None = None,
        selected: Tensor | None = None,
    ) -> Attended:
        arguments = (queries, batch, softmax, value_width, recent, entries, selected)
        return row_attention.attend_rows(self.target, *arguments, self.programs)

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        return self.sample_on_device(logits, draws).tolist()
