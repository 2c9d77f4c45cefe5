"""The pre-norm block that most families are a stack of."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.loading.gguf.names import GgufNames
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Family
from outrider.ops.interface import Ops

# x + f(norm(x))
FeedForward = Callable[[Ops, Tensor, RMSNorm, Batch], Tensor]

GGUF_BLOCK: GgufNames = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class SelfAttention(Protocol):
    def store(self, ops: Ops, x: Tensor, norm: RMSNorm | None, batch: Batch) -> Tensor:
        """Writes the caches for norm(x). Returns what `attend` needs."""

    def attend(
        self, ops: Ops, stored: Tensor, residual: Tensor, batch: Batch, carried: Intermediates, /
    ) -> Tensor: ...


class BlockFamily(Family, kw_only=True):
    """It says what its RoPE, its attention and its feed-forward part are."""

    def rope(self) -> Rope:
        raise NotImplementedError

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        raise NotImplementedError

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        raise NotImplementedError

    def declare(self, scope: Scope) -> Decoder:
        rope = self.rope()
        return Decoder(self, scope, [rope], lambda layer, index: Block(self, rope, layer, index))


class Block:
    def __init__(self, config: BlockFamily, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._attention_norm = scope.norm("input_layernorm", width, epsilon)
        self._attention = config.attention(scope, rope, index, inputs=width)
        self._feed_forward_norm = scope.norm("post_attention_layernorm", width, epsilon)
        self._feed_forward = config.feed_forward(scope, index)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        x = self._attention.attend(ops, self.store(ops, x, batch), x, batch, carried)
        return self._feed_forward(ops, x, self._feed_forward_norm, batch)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Only writes the caches."""
        return self._attention.store(ops, x, self._attention_norm, batch)
