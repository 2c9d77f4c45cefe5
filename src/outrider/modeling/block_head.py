"""A head that guesses a whole block of tokens in one pass: DFlash, DFlash2 and DSpark.

Its caches hold keys and values made from the target's hidden states. The block is the newest
token, or anchor, followed by mask tokens. Each of its rows guesses one position, and a small head
may then correct each guess by the one before it.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.modeling.decoder import Decoder, Layer, aux_name
from outrider.modeling.draft_head import DraftHead
from outrider.ops.interface import Ops
from outrider.validation import Count, Positive


class BlockConfig(msgspec.Struct, kw_only=True):
    """Every published layout, as speculation/block_layouts.py reads it."""

    layer: dict[str, Any] | None = None  # Qwen3's config, or else it has the target's layers
    num_layers: Positive
    aux_layers: list[Count]  # whose inputs it drafts from
    block_size: Positive  # in rows
    mask_token_id: Count
    sample_from_anchor: bool  # the anchor's row guesses too, so each row guesses the next position
    draft_vocab_size: Positive
    prefix: str = ""  # of its tensors' names
    has_embedding: bool = False  # without these two, it uses the target's
    has_head: bool = False
    input_embedding_scale: float = 1.0
    attention_value_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    is_causal: bool | None = None  # within the block. Unset, only the sliding layers are.
    is_anchored: bool = False  # windows are measured from the anchor, and not from each row

    markov_rank: Count = 0
    has_confidence: bool = False
    has_confidence_bias: bool = False
    confidence_head_with_markov: bool = True

    conv_kernel_size: Count = 0
    conv_group_size: Positive = 16
    selector_rank: Count = 0
    selector_top_k: Positive = 16

    @property
    def guesses(self) -> int:
        return self.block_size - (not self.sample_from_anchor)


class BlockLayer(Layer, Protocol):
    def remember(self, ops: Ops, context: Tensor, batch: Batch) -> None:
        """Caches what its attention makes of the context, which passes through nothing else."""


class Backbone:
    rope: Rope
    layers: Sequence[BlockLayer]
    epsilon: float
    streams = 1
    judges_before_norm = False  # what the confidence head reads

    def collapse(self, ops: Ops, x: Tensor) -> Tensor:
        return x


class MarkovHead:
    """DSpark's: a low-rank bias on the logits, by the token before."""

    def __init__(self, scope: Scope, config: BlockConfig, vocab_size: int) -> None:
        self._embedding = scope.linear(config.markov_rank, "sensitive", markov_w1=vocab_size)
        self._bias = scope.linear(
            config.markov_rank, "sensitive", markov_w2=config.draft_vocab_size
        )

    def __call__(self, ops: Ops, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The logits with their bias, and the embedding behind it."""
        embedded = ops.embed(previous, self._embedding.matrix)
        return self._bias(ops, embedded, residual=logits), embedded


class ConfidenceHead:
    """DSpark's estimate that a guess holds."""

    def __init__(self, scope: Scope, config: BlockConfig, width: int) -> None:
        self._inputs = width + config.markov_rank * config.confidence_head_with_markov
        self._weight = scope.table("proj.weight", 1, self._inputs)
        self._bias = scope.table("proj.bias", 1) if config.has_confidence_bias else None

    def __call__(self, features: list[Tensor]) -> list[float]:
        logits = torch.cat(features, dim=1)[:, : self._inputs] @ self._weight.values[0]
        return (logits + (self._bias.values if self._bias else 0)).sigmoid().tolist()


class Selector:
    """DFlash2's: it rescores a row's best tokens by how well they follow the one before."""

    def __init__(self, scope: Scope, config: BlockConfig, width: int, vocab_size: int) -> None:
        rank, self._count = config.selector_rank, min(config.selector_top_k, vocab_size)
        self._project = scope.linear(width, "sensitive", hidden_projection=rank)
        self._predecessors = scope.linear(rank, "sensitive", predecessor_codebook=vocab_size)
        self._successors = scope.linear(rank, "sensitive", successor_codebook=vocab_size)

    def __call__(self, ops: Ops, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        scores, tokens = logits.topk(self._count)
        context = ops.embed(previous, self._predecessors.matrix) * self._project(ops, states)
        following = ops.embed(tokens.flatten().int(), self._successors.matrix)
        scores += (following.unflatten(0, tokens.shape) * context[:, None]).sum(-1)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, scores)


class BlockHead(DraftHead):
    def __init__(
        self, config: BlockConfig, target: Decoder, scope: Scope, backbone: Backbone
    ) -> None:
        width, vocab_size = target.width, target.vocab_size
        self.config, self.scope, self._backbone, self.rope = config, scope, backbone, backbone.rope
        self.input_widths = dict.fromkeys(map(aux_name, config.aux_layers), width)
        self._fc = scope.linear(width * len(config.aux_layers), fc=width)
        self._context_norm = scope.norm("hidden_norm", width, backbone.epsilon)
        self._norm = scope.norm("norm", width, backbone.epsilon)
        self.embedding, self.output = target.embedding.whole, target.lm_head.whole
        if config.has_embedding:
            self.embedding = scope.linear(width, "sensitive", embed_tokens=vocab_size)
        if config.has_head:
            self.output = scope.linear(width, "sensitive", lm_head=config.draft_vocab_size)
        self.markov = self.confidence = self.selector = None
        if config.markov_rank:
            self.markov = MarkovHead(scope / "markov_head", config, vocab_size)
        if config.has_confidence:
            self.confidence = ConfidenceHead(scope / "confidence_head", config, width)
        if config.selector_rank:
            self.selector = Selector(scope / "candidate_selector", config, width, vocab_size)

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        joined = ops.join(*((batch.received[aux_name(n)], None) for n in self.config.aux_layers))
        context = self._context_norm(ops, self._fc(ops, joined))
        for layer in self._backbone.layers:
            layer.remember(ops, context, batch)
        return {}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        """Each span is a block. It needs no "state", and gives one for the small heads."""
        config, backbone = self.config, self._backbone
        x = ops.scale(ops.embed(batch.tokens, self.embedding.matrix), config.input_embedding_scale)
        x = ops.repeat(x, backbone.streams)
        for layer in backbone.layers:
            x = layer(ops, x, batch, {})
        x = backbone.collapse(ops, ops.take_rows(x, batch.output_rows))
        normed = self._norm(ops, x)
        logits = ops.linear(normed, self.output.matrix, scale=config.output_multiplier)
        if config.final_logit_softcapping > 0:
            logits = ops.soft_cap(logits, config.final_logit_softcapping)
        return {"logits": logits, "state": x if backbone.judges_before_norm else normed}
