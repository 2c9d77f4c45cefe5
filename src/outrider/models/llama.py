"""Llama, and the families that differ from it by a bias, a norm, a window or experts."""

from typing import Literal

from outrider.layers.attention import Attention
from outrider.layers.experts import NUMBERED, ExpertShape, MixtureOfExperts
from outrider.layers.mlp import GatedMLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.modeling.block import BlockConfig, FeedForward
from outrider.ops.sparse import Routing
from outrider.validation import Positive

QK_NORMS: dict[str, Literal["each head", "all heads"]] = {
    "qwen3": "each head",
    "qwen3_moe": "each head",
    "minimax_m2": "all heads",
}


class LlamaConfig(BlockConfig, kw_only=True):
    model_type: str
    hidden_act: Literal["silu", "swish"]
    intermediate_size: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    rope_parameters: RopeSettings
    head_dim: Positive | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Positive | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        if self.model_type in ("llama", "minimax_m2"):  # these may carry the key, to no effect
            return None
        full = self.layer_types is not None and self.layer_types[layer] == "full_attention"
        return None if full else self.sliding_window

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.head_size, self.max_position_embeddings)

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> Attention:
        family = self.model_type
        return Attention(
            layer / "self_attn",
            rope,
            inputs=inputs,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_size=self.head_size,
            qkv_bias=self.attention_bias or family == "qwen2",
            output_bias=self.attention_bias and family != "qwen2",
            qk_norm=QK_NORMS.get(family),
            epsilon=self.rms_norm_eps,
            window=self.window(index),
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        return GatedMLP(layer / "mlp", self.hidden_size, self.intermediate_size, self.mlp_bias)


class Qwen3MoeConfig(LlamaConfig, kw_only=True):
    num_local_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    norm_topk_prob: bool
    decoder_sparse_step: Positive
    mlp_only_layers: list[int]

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().feed_forward(layer, index)
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size, self.num_local_experts)
        routing = Routing(self.num_experts_per_tok, "softmax", self.norm_topk_prob)
        return MixtureOfExperts(layer / "mlp", shape, routing)


class MiniMaxM2Config(LlamaConfig, kw_only=True):
    num_local_experts: Positive
    num_experts_per_tok: Positive

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, count = layer / "block_sparse_moe", self.num_local_experts
        shape = ExpertShape(self.hidden_size, self.intermediate_size, count, names=NUMBERED)
        routing = Routing(self.num_experts_per_tok, "sigmoid", normalize=True)
        return MixtureOfExperts(
            scope, shape, routing, scope.table("e_score_correction_bias", count)
        )
