"""The pre-norm block that most families are a stack of."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.modeling.decoder import Decoder, DecoderConfig
from outrider.ops.base import Norm


class SelfAttention(Protocol):
    def store(self, ops: Any, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Writes the caches for norm(x). Returns what `mix` needs."""

    def mix(
        self, ops: Any, stored: Tensor, residual: Tensor, batch: Batch, carried: Intermediates, /
    ) -> Tensor: ...


# x + f(norm(x))
FeedForward = Callable[[Any, Tensor, RMSNorm, Batch], Tensor]


class BlockConfig(DecoderConfig, kw_only=True):
    """A family says what its RoPE, its attention and its feed-forward part are."""

    def rope(self) -> Rope:
        raise NotImplementedError

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        raise NotImplementedError

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        raise NotImplementedError

    def declare(self) -> Decoder:
        rope = self.rope()
        return Decoder(self, [rope], lambda scope, index: Block(self, rope, scope, index))


class Block:
    def __init__(self, config: BlockConfig, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._attention_norm = scope.norm("input_layernorm", width, epsilon)
        self._attention = config.attention(scope, rope, index, inputs=width)
        self._feed_forward_norm = scope.norm("post_attention_layernorm", width, epsilon)
        self._feed_forward = config.feed_forward(scope, index)

    def __call__(self, ops: Any, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        x = self._attention.mix(ops, self.remember(ops, x, batch), x, batch, carried)
        return self._feed_forward(ops, x, self._feed_forward_norm, batch)

    def remember(self, ops: Any, x: Tensor, batch: Batch) -> Tensor:
        """Only writes the caches."""
        return self._attention.store(ops, x, self._attention_norm.norm, batch)
