"""Llama 4: attention within chunks, every fourth layer without RoPE, and one expert a token."""

from dataclasses import replace
from typing import Literal

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names, shared_expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.llama import Llama
from outrider.ops.types import Routing
from outrider.validation import Count, Positive

MAVERICK_EXPERTS = 128


class Llama4(Llama, kw_only=True):
    model_type = "llama4_text"
    architecture = "Llama4ForCausalLM"
    other_types = ("llama4",)
    gguf_architectures = ("llama4",)
    gguf_names = (
        Llama.gguf_names
        | expert_names("feed_forward", *PROJECTIONS)
        | shared_expert_names("feed_forward.shared_expert")
        | {f"ffn_{each}": f"feed_forward.{each}_proj" for each in ("gate", "up", "down")}
    )
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 5e5},
        "num_key_value_heads": 8,
        "head_dim": 128,
        "interleave_moe_layer_step": 1,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
    }
    other_keys = "interleave_moe_layer_step no_rope_layer_interval for_llm_compressor"

    layer_types: list[Literal["chunked_attention", "full_attention"]]
    attention_chunk_size: Positive | None
    no_rope_layers: list[int]  # despite the name, 1 for a layer that has RoPE
    use_qk_norm: bool = True
    attn_temperature_tuning: bool = True
    attn_scale: float = 0.1
    floor_scale: Positive = 8192
    intermediate_size_mlp: Positive = 16384
    moe_layers: list[Count]
    num_local_experts: Positive = 16
    num_experts_per_tok: Positive = 1

    def __post_init__(self) -> None:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")

    def ropes(self) -> list[Rope]:
        """The layers without one scale their queries by position."""
        gains = RopeSettings(
            rope_theta=1e4,
            original_max_position_embeddings=self.floor_scale,
            llama_4_scaling_beta=self.attn_scale * self.attn_temperature_tuning,
        )
        rope = self.rope()
        without = Rope(gains, 0, rope.max_context, lead=1)
        return [rope if each else without for each in self.no_rope_layers[: self.num_hidden_layers]]

    def attention_shape(self, index: int) -> AttentionShape:
        rotates = bool(self.no_rope_layers[index])
        size = self.attention_chunk_size if self.layer_types[index] == "chunked_attention" else None
        return replace(
            super().attention_shape(index),
            rotates=rotates,
            qk_norm="weightless" if rotates and self.use_qk_norm else None,
            window=size,
            chunked=size is not None,
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, width, inner = layer / "feed_forward", self.hidden_size, self.intermediate_size
        if index not in self.moe_layers:
            return MLP(scope, width, self.intermediate_size_mlp, activation=self.activation)
        shape = ExpertShape(width, inner, self.num_local_experts, self.activation)
        shape = replace(shape, weighs_inputs=True, shared=inner, shared_name="shared_expert")
        return MixtureOfExperts(scope, shape, Routing(self.num_experts_per_tok, "sigmoid", False))

    def adapt_safetensors(self, index: Index) -> Index:
        index = self.deinterleaved(index.replaced({r"\.router\.": ".gate."}))
        return index.with_experts_apart(self.num_local_experts, self.intermediate_size)

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers, step = range(config["num_hidden_layers"]), config["interleave_moe_layer_step"]
        every, chunk = config["no_rope_layer_interval"], config["attention_chunk_size"]
        rotates = config.get("no_rope_layers") or [int((n + 1) % every > 0) for n in layers]
        kinds = ["chunked_attention" if x and chunk else "full_attention" for x in rotates]
        sparse = config.get("moe_layers")
        return super().complete(config) | {
            "no_rope_layers": rotates,
            "layer_types": config.get("layer_types") or kinds,
            "moe_layers": list(layers[step - 1 :: step]) if sparse is None else sparse,
            "attn_temperature_tuning": bool(config.get("attn_temperature_tuning", True)),
        }

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        """What the files leave out is as in the two releases."""
        config = super().from_gguf(gguf)
        gguf.assume("attention.sliding_window", None)
        return (
            config
            | gguf.experts()
            | {
                "intermediate_size_mlp": config["intermediate_size"],
                "interleave_moe_layer_step": gguf.get("interleave_moe_layer_step"),
                "no_rope_layers": gguf.rotating_layers(),
                "use_qk_norm": gguf.get("expert_count") != MAVERICK_EXPERTS,
            }
        )
