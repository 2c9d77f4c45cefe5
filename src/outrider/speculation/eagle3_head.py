"""The EAGLE-3 head: a decoder layer that drafts from three of its target's hidden states."""

from itertools import zip_longest
from typing import Any

import msgspec
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.modeling.block import Block, BlockFamily
from outrider.modeling.decoder import Decoder, aux_name
from outrider.modeling.draft_head import DraftHead
from outrider.ops.interface import Ops
from outrider.runner.families import parse_family


class Eagle3Config(msgspec.Struct, kw_only=True):
    """Every published layout, as eagle3.py reads it. `Eagle3.declare` spells it for KV stores."""

    layer: dict[str, Any]
    aux_layers: list[int]  # whose inputs it drafts from
    target_width: int
    draft_vocab_size: int
    has_fc: bool = True  # without it, the state is the target's final, normed, hidden state
    has_embedding: bool = False  # without these two, it uses the target's
    has_head: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    logit_scale: float = 1.0


class Eagle3Head(DraftHead):
    def __init__(self, config: Eagle3Config, target: Decoder) -> None:
        layer = parse_family(config.layer)
        assert isinstance(layer, BlockFamily)
        width, epsilon, aux_width = layer.hidden_size, layer.rms_norm_eps, config.target_width
        self.config, self.rope, self._target = config, layer.rope(), target
        self.input_widths = {aux_name(each): aux_width for each in config.aux_layers} | {
            "state": width
        }

        self.logit_scale = config.logit_scale
        self.scope = scope = Scope("")
        count = len(config.aux_layers)
        self._aux_norms = [
            scope.norm(f"fc_norm.{index}", aux_width, epsilon)
            for index in range(count)
            if config.fc_norm
        ]
        joined = aux_width * count
        self._fc_norm = scope.norm("input_norm", joined, epsilon) if config.norm_before_fc else None
        self._fc = scope.linear(joined, fc=width) if config.has_fc else None

        first = scope / "layers.0"
        self._token_norm = first.norm("input_layernorm", width, epsilon)
        self._state_norm = first.norm("hidden_norm", width, epsilon)
        self._attention = layer.attention(first, self.rope, 0, inputs=2 * width)
        self._mlp_norm = first.norm("post_attention_layernorm", width, epsilon)
        self._mlp = layer.feed_forward(first, 0)
        self._later_layers = [
            Block(layer, self.rope, scope / f"layers.{index}", index)
            for index in range(1, layer.num_hidden_layers)
        ]
        self._norm = scope.norm("norm", width, epsilon)

        if config.has_embedding:
            self.embedding = scope.linear(width, "sensitive", embed_tokens=layer.vocab_size)
        else:
            self.embedding = target.embedding.whole
        if config.has_head:
            self.output = scope.linear(width, "sensitive", lm_head=config.draft_vocab_size)
        else:
            self.output = target.lm_head.whole

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        state = self._fuse(ops, [batch.received[aux_name(each)] for each in self.config.aux_layers])
        if self._later_layers:
            self._run(ops, state, batch)
        else:
            self._attention.store(ops, self._input(ops, state, batch), None, batch)
        return {"state": state}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        state = batch.received["state"]
        x = self._run(ops, state, batch)
        logits = self.output(ops, x, self._norm)
        return {"logits": logits, "state": _normed(ops, x, self._norm, self.config.norm_output)}

    def _fuse(self, ops: Ops, states: list[Tensor]) -> Tensor:
        if self._fc is None:
            return self._target.normed(ops, states[0])
        joined = ops.join(*zip_longest(states, [each.norm for each in self._aux_norms]))
        return self._fc(ops, joined, self._fc_norm)

    def _input(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        return ops.join((tokens, self._token_norm.norm), (state, self._state_norm.norm))

    def _run(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        residual = _normed(ops, state, self._state_norm, self.config.norm_before_residual)
        x = self._attention(ops, self._input(ops, state, batch), None, residual, batch, {})
        x = self._mlp(ops, x, self._mlp_norm, x, batch)
        for layer in self._later_layers:
            x = layer(ops, x, batch, {})
        return x


def _normed(ops: Ops, x: Tensor, norm: RMSNorm, wanted: bool) -> Tensor:
    return norm(ops, x) if wanted else x
