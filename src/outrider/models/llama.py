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
from outrider.modeling.family import Config, Names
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
    gguf_architectures: ClassVar[Names] = ("llama",)
    gguf_names = GGUF_BLOCK | {
        "attn_qkv": "self_attn.qkv_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }
    gguf_interleaves_rope: ClassVar[bool] = True
    gguf_varying: ClassVar[tuple[str, ...]] = ()  # sizes that differ among layers
    defaults = {
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_theta": 1e4},
    }
    assumed = {"rope_interleaved": False}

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
    def complete(cls, config: Config) -> Config:
        heads = config["num_attention_heads"]
        if cls.model_type in ("llama", "mistral") and not config.get("head_dim"):
            config["head_dim"] = config["hidden_size"] // heads  # their KV stores' keys spell it
        return config | {"num_key_value_heads": config.get("num_key_value_heads") or heads}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = gguf.common(*cls.gguf_varying)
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
        index = self.unfused(index)
        return self.deinterleaved(index) if self.gguf_interleaves_rope else index

    def unfused(self, index: Index) -> Index:
        """The converter may have stacked a layer's queries, keys and values."""
        for name in [each for each in index.tensors if each.endswith("self_attn.qkv_proj.weight")]:
            shape = self.attention_shape(min(int(name.split(".")[2]), self.num_hidden_layers - 1))
            keys, values = (shape.kv_heads * x for x in (shape.head_size, shape.value_size or 0))
            queries = index.tensors[name].shape[0] - keys - (values or keys)
            rows = {"q_proj": queries, "k_proj": keys, "v_proj": values or keys}
            index = index.split(name.removesuffix(".weight"), 1, **rows)
        return index

    def deinterleaved(self, index: Index) -> Index:
        index = index.changed("q_proj", Deinterleaved(self.num_attention_heads))
        return index.changed("k_proj", Deinterleaved(self.num_key_value_heads))
