"""The blocks that most families are a stack of."""

from collections.abc import Callable
from typing import Protocol, cast

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.loading.gguf.names import GgufNames
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.family import Family
from outrider.ops.interface import Ops

# residual + f(norm(x)), from x, the norm and the residual
FeedForward = Callable[[Ops, Tensor, RMSNorm | None, Tensor | None, Batch], Tensor]

GGUF_BLOCK: GgufNames = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


GGUF_POST_NORMS: GgufNames = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Mixer(Protocol):
    """What passes information between positions: attention, or a recurrence."""

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        norm: RMSNorm | None,
        residual: Tensor | None,
        batch: Batch,
        carried: Intermediates,
    ) -> Tensor:
        """residual + f(norm(x))"""


class SelfAttention(Mixer, Protocol):
    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> object:
        """Only writes the caches."""


class BlockFamily(Family, kw_only=True):
    """It says what its RoPE, its attention and its feed-forward part are."""

    def rope(self) -> Rope:
        raise NotImplementedError

    def ropes(self) -> list[Rope]:
        """One for each layer. Layers that are alike share theirs."""
        return [self.rope()] * self.num_hidden_layers

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        raise NotImplementedError

    def mixer(self, layer: Scope, rope: Rope, index: int) -> Mixer:
        """A hybrid gives a recurrence for some layers."""
        return self.attention(layer, rope, index, self.hidden_size)

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        raise NotImplementedError

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        return Block(self, rope, scope, index)

    def declare(self, scope: Scope) -> Decoder:
        ropes = self.ropes()
        return Decoder(self, scope, distinct(ropes), lambda own, n: self.block(own, ropes[n], n))


def distinct(ropes: list[Rope]) -> list[Rope]:
    """The first is the one that sets the context length."""
    return sorted(dict.fromkeys(ropes), key=lambda rope: rope.max_context)


class Block:
    def __init__(self, config: BlockFamily, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._attention_norm = scope.norm("input_layernorm", width, epsilon)
        self._mixer = config.mixer(scope, rope, index)
        self._feed_forward_norm = scope.norm("post_attention_layernorm", width, epsilon)
        self._feed_forward = config.feed_forward(scope, index)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        x = self._mixer(ops, x, self._attention_norm, x, batch, carried)
        return self._feed_forward(ops, x, self._feed_forward_norm, x, batch)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Only writes the caches. It is for draft layers, which are never recurrent."""
        cast(SelfAttention, self._mixer).store(ops, x, self._attention_norm, batch)


class PostNormBlock:
    """What each part gives is normed before it joins the residual."""

    def __init__(
        self,
        config: Family,
        scope: Scope,
        mixer: Mixer,
        feed_forward: FeedForward,
        pre_norms: bool = True,
        post_epsilon: float | None = None,
    ) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._mixer, self._feed_forward = mixer, feed_forward
        self._before = [
            scope.norm(name, width, epsilon) if pre_norms else None
            for name in ("input_layernorm", "pre_feedforward_layernorm")
        ]
        self._after = [
            scope.norm(name, width, post_epsilon or epsilon)
            for name in ("post_attention_layernorm", "post_feedforward_layernorm")
        ]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        update = self._mixer(ops, x, self._before[0], None, batch, carried)
        x = ops.add(x, self._after[0](ops, update))
        update = self._feed_forward(ops, x, self._before[1], None, batch)
        return ops.add(x, self._after[1](ops, update))
