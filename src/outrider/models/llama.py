"""Llama, and the families that differ from it by a bias, a norm or a window."""

from typing import Literal

from torch import Tensor

from outrider.backends.base import Backend
from outrider.batch import Batch
from outrider.layers.attention import Attention
from outrider.layers.mlp import GatedMLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.weights import Scope
from outrider.models.decoder import Decoder, DecoderConfig
from outrider.validation import Positive


class LlamaConfig(DecoderConfig, kw_only=True):
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]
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
        if self.model_type == "llama":  # its configs sometimes carry the key, to no effect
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
            head_norm_epsilon=self.rms_norm_eps if family == "qwen3" else None,
            window=self.window(index),
        )

    def declare(self) -> Decoder:
        rope = self.rope()
        return Decoder(self, rope, lambda scope, index: LlamaLayer(self, rope, scope, index))


class LlamaLayer:
    def __init__(self, config: LlamaConfig, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.attention_norm = scope.norm("input_layernorm", width, epsilon)
        self.attention = config.attention(scope, rope, index, inputs=width)
        self.mlp_norm = scope.norm("post_attention_layernorm", width, epsilon)
        self.mlp = GatedMLP(scope / "mlp", width, config.intermediate_size, config.mlp_bias)

    def __call__(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        x = self.attention(ops, x, self.attention_norm, batch)
        return self.mlp(ops, x, self.mlp_norm)
