"""Hands each op to its kernel. On the device "cpu", Triton's interpreter runs them."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Batch
from outrider.ops.base import SCALE_DTYPE, Backend, Forward, Norm, Partial
from outrider.ops.cuda import attention, linear, rope, rows, sampling, weights
from outrider.ops.cuda.graphs import Graphs, Recorder
from outrider.ops.cuda.weights import Matrix
from outrider.ops.shard import WHOLE, Shard
from outrider.quant.quantize import quantize
from outrider.quant.quantized import Quantized

QUANTIZED_ROWS_AT_A_TIME = 4096  # bounds the float32 temporaries

# [KV slots, key or value, heads, head size]. In int8, that and a scale for each head.
Cache = Tensor | tuple[Tensor, Tensor]


class CudaBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._recorder: Recorder | None = None
        self.programs = 1  # how many it takes to fill the device
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            if gpu.major < 8:
                raise ValueError(
                    f"backend 'cuda' needs compute capability 8.0, but {gpu.name} has "
                    f"{gpu.major}.{gpu.minor}; use backend 'reference'"
                )
            self._recorder = Recorder(device)
            self.programs = 2 * gpu.multi_processor_count

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        pieces = weight.split(QUANTIZED_ROWS_AT_A_TIME)
        parts = [quantize(piece.to(self.device), bits) for piece in pieces]
        codes, scales = [part.codes for part in parts], [part.scales for part in parts]
        return Quantized(torch.cat(codes), torch.cat(scales), bits, weight.shape[1])

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False
    ) -> Matrix:
        return weights.pack(weight, bias, gated, self.device)

    def allocate_cache(
        self, kv_slots: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> Cache:
        data = torch.empty(kv_slots, 2, heads, head_size, dtype=dtype, device=self.device)
        if dtype == torch.int8:
            return data, data.new_empty(kv_slots, 2, heads, dtype=SCALE_DTYPE)
        return data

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

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        if not table.bits:
            return rows.gather(table.values, tokens)
        x = weights.dequantize(table, torch.float32, tokens)
        return (
            x if table.order is None else torch.empty_like(x).index_copy_(1, table.order.long(), x)
        )

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return rows.gather(x, indices)

    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        widths = [x.shape[1] for x, _ in parts]
        out = torch.empty(len(parts[0][0]), sum(widths), dtype=torch.float32, device=self.device)
        for (x, norm), columns in zip(parts, out.split(widths, dim=1)):
            rows.place(x, columns, norm)
        return out

    def linear(
        self, x: Tensor, weight: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return linear.linear(rows.as_operand(x, norm, weight.operand_dtype), weight, residual)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Cache,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        norms = (query_norm, key_norm)
        return rope.rotate_and_store(qkv, rotations, _with_scales(cache), batch, *norms, shard)

    def attend(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        return attention.attend(queries, _with_scales(cache), batch, scale, window, self.programs)

    def attend_shard(
        self,
        queries: Tensor,
        cache: Cache,
        batch: Batch,
        scale: float,
        window: int | None,
        shard: Shard,
    ) -> Partial:
        stored = _with_scales(cache)
        heads = queries.shape[1] // stored[0].shape[-1]
        log_mass = queries.new_empty(len(queries), heads, dtype=torch.float32)
        arguments = (stored, batch, scale, window, self.programs, shard, log_mass)
        return Partial(attention.attend(queries, *arguments), log_mass)

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        return self.sample_on_device(logits, draws).tolist()

    def sample_on_device(
        self, logits: Tensor, draws: NDArray[np.void], picks: Tensor | None = None
    ) -> Tensor:
        return sampling.sample(logits, draws, picks)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return sampling.log_sum_exp(logits)


def _with_scales(cache: Cache) -> tuple[Tensor, Tensor | None]:
    return (cache, None) if isinstance(cache, Tensor) else cache
