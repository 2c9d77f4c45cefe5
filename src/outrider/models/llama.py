"""Llama, which most other families are a variation of."""

from typing import ClassVar, Literal

from outrider.layers.attention import Attention, AttentionShape
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.loading.views import Deinterleaved
from outrider.modeling.block import GGUF_BLOCK, BlockFamily, FeedForward, SelfAttention
from outrider.modeling.family import Config
from outrider.ops.types import Activation, Function
from outrider.validation import Positive

FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


class Llama(BlockFamily, kw_only=True):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    gguf_architectures: ClassVar[tuple[str, ...]] = ("llama",)
    gguf_names = GGUF_BLOCK | {
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }
    gguf_interleaves_rope: ClassVar[bool] = True

    hidden_act: Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "relu2"]
    intermediate_size: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    rope_parameters: RopeSettings
    head_dim: Positive | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return Activation(FUNCTIONS[self.hidden_act])

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.head_size, self.max_position_embeddings)

    def attention_shape(self, index: int) -> AttentionShape:
        return AttentionShape(
            self.hidden_size,
            self.num_attention_heads,
            self.num_key_value_heads,
            self.head_size,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            epsilon=self.rms_norm_eps,
        )

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        return Attention(layer / "self_attn", rope, self.attention_shape(index), inputs)

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        sizes = (self.hidden_size, self.intermediate_size)
        return MLP(layer / "mlp", *sizes, self.mlp_bias, self.activation)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = gguf.common()
        if "llama_4_scaling_beta" in config["rope_parameters"]:
            raise ValueError("attention.temperature_scale (Ministral 3) is not supported")
        usual = config["hidden_size"] // config["num_attention_heads"]
        size = gguf.get("attention.key_length", default=usual)
        rotary = gguf.get("rope.dimension_count", default=size)
        config["rope_parameters"]["partial_rotary_factor"] = rotary / size
        return config | {
            "head_dim": size,
            "attention_bias": gguf.has_tensor("blk.0.attn_output.bias"),
            "mlp_bias": gguf.has_tensor("blk.0.ffn_down.bias"),
        }

    def adapt_gguf(self, index: Index) -> Index:
        if not self.gguf_interleaves_rope:
            return index
        index = index.changed("q_proj", Deinterleaved(self.num_attention_heads))
        return index.changed("k_proj", Deinterleaved(self.num_key_value_heads))
