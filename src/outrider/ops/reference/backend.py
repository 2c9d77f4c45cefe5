"""Every op in float32, whatever the weights are stored in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import Batch
from outrider.ops.interface import Elementwise, Ops, PlainKV, row_width
from outrider.ops.reference import formulas, recurrence
from outrider.ops.reference.cache import each_token, read_rows, round_into, widened, write_rows
from outrider.ops.reference.formulas import normalize, rotate
from outrider.ops.reference.sampling import sample
from outrider.ops.shard import WHOLE, Shard
from outrider.ops.types import (
    Activation,
    Attended,
    HeadPart,
    HyperMix,
    KVStorage,
    Matrix,
    Norm,
    Rotation,
    Routing,
    RowStorage,
    Softmax,
    Stack,
)
from outrider.quant.blocks import Blocks
from outrider.quant.quantize import quantize
from outrider.quant.quantized import Quantized
from outrider.quant.stored import Rows, Stored, by_rows, concatenate, dense


@dataclass
class ReferenceMatrix(Matrix):
    stored: Rows
    bias: Tensor | None
    activation: Activation | None

    @property
    def shape(self) -> tuple[int, int]:
        """[outputs, inputs], where a gate row and its up row make one output."""
        rows, inputs = self.stored.shape
        return rows // 2 if self.activation and self.activation.gated else rows, inputs

    def rows(self, index: Tensor | slice) -> Tensor:
        return dense(self.stored[index]).float()


@dataclass
class ReferenceStack(Stack):
    matrices: list[ReferenceMatrix]


class ReferenceOps(Ops):
    name = "reference"

    convolve = staticmethod(recurrence.convolve)
    recur = staticmethod(recurrence.recur)

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        torch.set_num_threads(threads)

    def quantize(self, weight: Tensor, bits: int) -> Quantized:
        return quantize(weight.to(self.device), bits)

    def pack_parts(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        weight = concatenate([by_rows(part).to(self.device) for part in parts])
        if isinstance(weight, Blocks) and not weight.layout.name and weight.layout.bits == 8:
            weight = weight.unpacked()  # which is no larger, and quicker to read
        if isinstance(weight, Tensor):
            weight = weight.to(self.device, copy=True)  # lets go of the checkpoint's file
        else:
            weight = weight.to(self.device)
        return ReferenceMatrix(weight, None if bias is None else bias.to(self.device), activation)

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        return ReferenceStack(cast(list[ReferenceMatrix], list(matrices)))

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        assert isinstance(table, ReferenceMatrix)
        return table.rows(tokens)

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def _place(self, positions: Tensor | None, heads: int, parts: Sequence[HeadPart]) -> Tensor:
        treated = [formulas.head_part(part, heads, positions) for part in parts]
        return torch.cat(treated, dim=-1).flatten(1)

    def _elementwise(self, x: Tensor, formula: Elementwise) -> Tensor:
        y = formula.outer * formulas.FUNCTIONS[formula.function](formula.inner * x)
        if (factors := formula.factors) is not None:
            y = (y.unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)
        return y if formula.addend is None else y + formula.addend

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        assert isinstance(weight, ReferenceMatrix)
        y = functional.linear(normalize(x, norm), weight.rows(slice(None)), weight.bias)
        if weight.activation:
            y = formulas.activated(y, weight.activation)
        return y * scale if residual is None else y * scale + residual

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: KVStorage,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        shard: Shard = WHOLE,
    ) -> Tensor:
        assert isinstance(cache, PlainKV)
        _, _, heads, size = cache.tensors[0].shape
        queries, keys, values = qkv.unflatten(1, (-1, size)).tensor_split([-2 * heads, -heads], 1)
        rotation = None if rotations is None else Rotation(rotations, 0, interleaved=False)
        keys = rotate(normalize(keys, key_norm), rotation, batch.positions[:, None])
        rows = torch.stack([keys, values], dim=1)[shard.holds(batch.kv_slots)]
        round_into(cache.tensors, shard.places(batch.kv_slots), rows, size)
        return rotate(normalize(queries, query_norm), rotation, batch.positions[:, None]).flatten(1)

    def attend(
        self,
        queries: Tensor,
        cache: KVStorage,
        batch: Batch,
        softmax: Softmax,
        shard: Shard = WHOLE,
    ) -> Attended:
        assert isinstance(cache, PlainKV)
        _, _, heads, size = cache.tensors[0].shape
        outputs, log_sums = [], []
        for slot, (begin, end) in zip(batch.slots.tolist(), pairwise(batch.span_starts.tolist())):
            positions = batch.positions[begin:end]
            length = int(positions[-1]) + 1
            window = softmax.window or length
            oldest = max(0, int(positions[0]) + 1 - window)
            context = torch.arange(oldest, length, device=self.device)
            blocks = batch.block_tables[slot, context // batch.block_size]
            kv_slots = blocks * batch.block_size + context % batch.block_size
            keys, values = widened(cache.tensors, shard.places(kv_slots), size).unbind(1)
            grouped = queries[begin:end].unflatten(1, (heads, -1, size))
            dots = torch.einsum("qhgd,khd->qhgk", grouped, keys).flatten(1, 2)
            seen, own = context[shard.holds(kv_slots)], positions[:, None, None]
            origin = own[:1] if softmax.anchored else own
            first = origin - (origin % window if softmax.chunked else window - 1)
            hidden = (seen < first) | (seen > (own[-1:] if softmax.whole_span else own))
            weights, log_sum = formulas.weigh(dots, softmax, hidden)
            weights = weights.unflatten(1, (heads, -1))
            outputs.append(torch.einsum("qhgk,khd->qhgd", weights, values).flatten(1))
            log_sums.append(log_sum)
        return Attended(torch.cat(outputs), None if shard == WHOLE else torch.cat(log_sums))

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        batch: Batch,
        bias: Tensor | None = None,
        table: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        match routing.scoring:
            case "softmax":
                scores = logits.softmax(-1)
            case "sigmoid":
                scores = logits.sigmoid()
            case "sqrtsoftplus":
                scores = functional.softplus(logits).sqrt()
        if table is None:
            choices = formulas.choose(scores if bias is None else scores + bias, routing)
        else:
            choices = table[batch.tokens].long()
        weights = scores.gather(1, choices)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return choices.float(), weights * routing.scale * (1 if gains is None else gains[choices])

    def routed_linear(
        self, x: Tensor, stack: Stack, choices: Tensor | None = None, first: int | None = None
    ) -> Tensor:
        assert isinstance(stack, ReferenceStack)
        if choices is None:
            choices = torch.arange(len(stack.matrices), device=self.device).expand(len(x), -1)
        outputs, width = stack.matrices[0].shape
        inputs = x.unflatten(1, (-1, width)).expand(*choices.shape, width)
        y, choices = x.new_zeros(*choices.shape, outputs), choices - (first or 0)
        for index in choices.unique().long().tolist():
            if 0 <= index < len(stack.matrices):
                y[choices == index] = self.linear(inputs[choices == index], stack.matrices[index])
        return y.flatten(1)

    def combine(
        self, x: Tensor, count: int, weights: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        parts = x.unflatten(1, (count, -1))
        y = parts.mean(1) if weights is None else (parts * weights[..., None]).sum(1)
        return y if residual is None else y + residual

    def store_rows(self, x: Tensor, cache: RowStorage, batch: Batch) -> None:
        write_rows(cache, torch.cat([token.last(cache, 1) for token in each_token(batch)]), x)

    def keep_rows(self, cache: RowStorage, batch: Batch, x: Tensor | None = None) -> None:
        fresh = [each[cache.fresh :] for each in cache.tensors] if x is None else [x.detach()]
        for token in each_token(batch):
            place = token.slot * cache.ring + token.position % cache.ring
            for tensor, rows in zip(cache.tensors, fresh):
                tensor[place] = rows[token.row]

    def compress(
        self,
        states: RowStorage,
        position_bias: Tensor,
        norm: Norm | None,
        rotation: Rotation | None,
        entries: RowStorage,
        batch: Batch,
    ) -> None:
        ratio, width = entries.ratio, entries.width
        for token in each_token(batch):
            if (token.position + 1) % ratio:
                continue
            groups = states.data[token.last(states, ratio * states.width // (2 * width))]
            values, logits = groups.unflatten(0, (-1, ratio)).chunk(2, dim=-1)
            values, logits = (
                torch.cat([x[:-1, :, :width], x[-1:, :, -width:]]).flatten(0, 1)
                for x in (values, logits + position_bias)
            )
            entry = normalize((logits.softmax(0) * values).sum(0), norm)
            entry = rotate(entry, rotation, token.position + 1 - ratio)
            write_rows(entries, token.last(entries, 1), entry[None])

    def select_top(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: RowStorage,
        count: int,
        batch: Batch,
        block: int = 0,
    ) -> Tensor:
        selected = queries.new_full((len(queries), count), -1)
        for token in each_token(batch):
            dots = queries[token.row].view(-1, keys.width) @ read_rows(keys, token.last(keys)).T
            scores = dots.relu().sum(0) if weights is None else weights[token.row] @ dots.relu()
            if block:
                scores = dots[0, : token.position // block * block].view(-1, block).amax(1)
            best = formulas.top(scores, count).sort().values
            selected[token.row, : len(best)] = best
        return selected

    def ungroup(
        self, selected: Tensor, ratio: int, batch: Batch, own_apart: bool = False
    ) -> Tensor:
        lead = not own_apart
        out = selected.new_full((len(selected), (selected.shape[1] + 1) * ratio - lead), -1)
        for row, entries, position in zip(out, selected.long().tolist(), batch.positions.tolist()):
            tokens = [each * ratio + i for each in entries if each >= 0 for i in range(ratio)]
            tokens += range((position + lead) // ratio * ratio, position + 1)
            row[: len(tokens)] = row.new_tensor(tokens)
        return out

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
        width = row_width(softmax, recent, entries)
        outputs, log_sums = [], []
        for token in each_token(batch):
            found = [read_rows(recent, token.window(recent, softmax))] if recent else []
            if entries:
                places = token.last(entries)
                if selected is not None:
                    places = places[selected[token.row][selected[token.row] >= 0].long()]
                found.append(read_rows(entries, places))
            rows = torch.cat(found)
            weights, log_sum = formulas.weigh(queries[token.row].view(-1, width) @ rows.T, softmax)
            outputs.append(weights @ rows[:, :value_width])
            log_sums.append(log_sum)
        sharded = entries is not None and entries.shard != WHOLE
        return Attended(torch.stack(outputs).flatten(1), torch.stack(log_sums) if sharded else None)

    def hyper_gates(self, mix: HyperMix, streams: int) -> Tensor:
        return formulas.mix_logits(mix, 0, slice(streams)).sigmoid() + mix.epsilon

    def hyper_merge(
        self, streams: Tensor, update: Tensor, mix: HyperMix, iterations: int
    ) -> Tensor:
        n, epsilon = streams.shape[1] // update.shape[1], mix.epsilon
        gates = 2 * formulas.mix_logits(mix, 1, slice(n, 2 * n)).sigmoid()
        logits = formulas.mix_logits(mix, 2, slice(2 * n, None)).unflatten(1, (n, n))
        matrix = logits.softmax(-1) + epsilon
        for iteration in range(iterations):
            if iteration:
                matrix = matrix / (matrix.sum(-1, keepdim=True) + epsilon)
            matrix = matrix / (matrix.sum(-2, keepdim=True) + epsilon)
        mixed = matrix.mT @ streams.unflatten(1, (n, -1))
        return (mixed + gates[..., None] * update[:, None]).flatten(1)

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        return [sample(row, draw) for row, draw in zip(logits, draws)]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)
