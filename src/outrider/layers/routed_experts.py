"""The weighted sum of the experts that each token has chosen, wherever they are kept."""

import copy
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from outrider.layers.expert_mlps import ExpertMLPs, ExpertShape
from outrider.layers.scope import Scope
from outrider.layers.weights import Linear
from outrider.loading.pager import ExpertPager
from outrider.ops.cpu.packing import CpuMatrix
from outrider.ops.interface import Ops
from outrider.ops.threads import torch_on_one_thread

# From about this many rows for each expert, sending it to the card beats multiplying it in RAM.
STREAMED_ROWS = 32

Finish = Callable[[Tensor | None], Tensor]  # adds the sum to a residual


def least_streamed_tokens(fraction_used: float) -> int:
    return round(STREAMED_ROWS / fraction_used)


class RoutedExperts:
    def __init__(self, scope: Scope, shape: ExpertShape, chosen: int) -> None:
        self._chosen, self._weighs_inputs, self._pager = chosen, shape.weighs_inputs, ExpertPager()
        used = chosen / shape.count
        self._mlps = ExpertMLPs(lambda n: scope / f"experts.{n}", shape, used, self._pager)

    def begin(self, ops: Ops, x: Tensor, choices: Tensor, weights: Tensor) -> Finish:
        """Ops that come before the finish overlap with what this begins."""
        if not self._mlps.down.is_on_host:
            if self._pager.has_experts:
                ops.host(self._pager, choices)
            return partial(self._sum, ops, x, choices, weights)
        ops.host(self._send, sent := ops.join((x, None), (choices, None), (weights, None)))

        def finish(residual: Tensor | None) -> Tensor:
            ops.host(partial(self._receive, ops), sent, total := ops.blank(x, x.shape[1]))
            return total if residual is None else ops.add(total, residual)

        return finish

    def _sum(
        self, ops: Ops, x: Tensor, choices: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        chosen = self._chosen
        if self._weighs_inputs:
            outputs = self._mlps(ops, ops.multiply(ops.repeat(x, chosen), weights), choices)
            return ops.combine(ops.scale(outputs, chosen), chosen, None, residual)
        return ops.combine(self._mlps(ops, x, choices), chosen, weights, residual)

    def _send(self, sent: Tensor) -> None:
        """The host will wait for this copy alone, and not for what the card is given next."""
        runtime = torch.get_device_module(sent.device)
        self._on_host, self._arrival = sent.to("cpu", non_blocking=True), runtime.Event()
        self._arrival.record(runtime.current_stream(sent.device))

    def _receive(self, card: Ops, sent: Tensor, total: Tensor) -> None:
        self._arrival.synchronize()
        sizes, experts = [total.shape[1], self._chosen, self._chosen], self._mlps.down
        with torch_on_one_thread():
            x, choices, weights = (each.contiguous() for each in self._on_host.split(sizes, 1))
            del self._on_host
            if self._pager.has_experts:
                self._pager(choices)
            # Rows that only pad a step choose -1.
            if (choices[:, 0] >= 0).sum() < least_streamed_tokens(experts.fraction_used):
                total.copy_(self._sum(experts.ops, x, choices, weights))
            else:
                self._stream(card, sent[:, : sizes[0]], choices, weights, total.zero_())

    def _stream(
        self, card: Ops, x: Tensor, choices: Tensor, weights: Tensor, total: Tensor
    ) -> None:
        """The card takes the chosen experts one at a time, and keeps none."""
        for number in self._mlps.down.held:
            rows, places = (choices == number).nonzero().unbind(1)
            if not len(rows):
                continue
            gate_up, down = (
                _copied(each.members[number], card)
                for each in (self._mlps.gate_up, self._mlps.down)
            )
            factors, rows = weights[rows, places, None].to(x.device), rows.to(x.device)
            inputs = x[rows] * factors if self._weighs_inputs else x[rows]
            outputs = down(card, gate_up(card, inputs))
            total.index_add_(0, rows, outputs if self._weighs_inputs else outputs * factors)


def _copied(expert: Linear, card: Ops) -> Linear:
    twin = copy.copy(expert)
    twin.pieces = [cast(CpuMatrix, piece).copied_to(card) for piece in expert.pieces]
    twin.ranks = None  # the layer adds up the ranks' terms once, for all its experts
    return twin
