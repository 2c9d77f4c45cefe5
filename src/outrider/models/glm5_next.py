"""GLM-5.3-Flash: KDA, and sparse latent attention with no RoPE, on a residual of four streams."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.hyper import HyperConnection, HyperShape
from outrider.layers.latent_attention import IndexShape, LatentShape
from outrider.layers.recurrent import KimiDeltaAttention, RecurrentShape
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.loading.views import Mapped
from outrider.modeling.block import Block, Mixer
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Config
from outrider.models.glm_moe_dsa import GlmMoeDsa
from outrider.models.kimi_linear import KDA_NAMES, kda_settings, unfused_kda
from outrider.ops.interface import Ops
from outrider.ops.types import Activation
from outrider.validation import Count, Positive


class Glm5Next(GlmMoeDsa, kw_only=True):
    """Its draft layer is DeepSeek's, with one stream."""

    model_type = "glm5_next_text"
    architecture = "Glm5NextForConditionalGeneration"
    other_types = ("glm5_next",)
    gguf_architectures = ("glm5-next", "glm5next")
    gguf_names = (
        GlmMoeDsa.gguf_names
        | KDA_NAMES
        | {
            f"hc_{x}_{y}.weight": f"hc_{x}_{y}"
            for x in ("attn", "ffn")
            for y in ("fn", "base", "scale")
        }
        | {
            "indexer_compressor_gate": "self_attn.indexer.index_kpool_compress_gate",
            "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
        }
    )
    defaults = {
        "max_position_embeddings": 1048576,
        "rope_parameters": None,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "n_routed_experts": 288,
        "swiglu_limit": 10.0,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        "index_kpool": 16,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    }
    assumed = {"mla_use_nope": True, "mhc": True, "index_kpool_compress": True}
    other_keys = "linear_attn_config"

    rope_parameters: RopeSettings | None = None  # type: ignore[assignment]
    qk_rope_head_dim: Literal[0] = 0
    first_k_dense_replace: Count = 0
    swiglu_limit: float
    layer_types: list[Literal["linear_attention", "indexed_attention"]]
    linear_num_heads: Positive
    linear_head_dim: Positive
    linear_conv_kernel_dim: Positive
    linear_lower_bound: float | None
    index_kpool: Positive
    index_kpool_always_select_tail: Literal[True] = True
    hc_mult: Positive
    hc_sinkhorn_iters: Positive
    hc_eps: float

    @property
    def activation(self) -> Activation:
        return Activation(limit=self.swiglu_limit)

    def rope(self) -> Rope:
        return Rope.none(self.max_position_embeddings)

    def latent_shape(self) -> LatentShape:
        return replace(super().latent_shape(), epsilon=self.rms_norm_eps)

    def indexer(self, index: int) -> IndexShape | None:
        shape = super().indexer(index)
        if shape and shape.reuses and "indexed_attention" not in self.layer_types[:index]:
            raise ValueError(f"config.json: layer {index} has no earlier top-k to reuse")
        return shape and replace(shape, pool=self.index_kpool)

    def mixer(self, layer: Scope, rope: Rope, index: int) -> Mixer:
        if self.layer_types[index : index + 1] != ["linear_attention"]:
            return super().mixer(layer, rope, index)
        heads, size = self.linear_num_heads, self.linear_head_dim
        shape = RecurrentShape(
            self.hidden_size,
            heads,
            heads,
            size,
            size,
            self.linear_conv_kernel_dim,
            self.rms_norm_eps,
        )
        return KimiDeltaAttention(layer / "self_attn", shape, self.linear_lower_bound)

    def declare(self, scope: Scope) -> Decoder:
        rope = self.rope()
        model = Decoder(self, scope, [rope], lambda own, index: StreamBlock(self, rope, own, index))
        model.streams = self.hc_mult
        return model

    def adapt_safetensors(self, index: Index) -> Index:
        index = index.replaced(
            {r"\.A_log$": ".decay_rate.weight", r"(?<=index_kpool_compress_gate)$": ".weight"}
        ).changed("decay_rate", Mapped("exp"))
        return index.with_experts_apart(self.n_routed_experts, self.moe_intermediate_size)

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers = range(config["num_hidden_layers"])
        kinds = config.get("layer_types") or ["linear" if n % 4 < 3 else "full" for n in layers]
        kinds = ["linear_attention" if "linear" in each else "indexed_attention" for each in kinds]
        config = super().complete(config) | kda_settings(config) | {"layer_types": kinds}
        linear = config.get("linear_attn_config")
        if linear and linear.get("safe_gate", True) and config["linear_lower_bound"] is None:
            config["linear_lower_bound"] = -5.0
        return config

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        layers, dense = config["num_hidden_layers"], config["first_k_dense_replace"]
        attends = gguf.per_layer("attention.head_count_kv")[:layers]
        limits = {
            *gguf.get("swiglu_clamp_exp", list[float]),
            *gguf.get("swiglu_clamp_shexp", list[float]),
        }
        if len(limits) != 1:
            raise ValueError("its layers differ in swiglu_clamp, which is not supported")
        return config | {
            "layer_types": ["indexed_attention" if x else "linear_attention" for x in attends],
            "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(layers)],
            "swiglu_limit": limits.pop(),
            "linear_num_heads": config["num_attention_heads"],
            "linear_head_dim": gguf.get("kda.head_dim"),
            "linear_conv_kernel_dim": gguf.get("ssm.conv_kernel"),
            "linear_lower_bound": gguf.get("kda.gate_lower_bound", float, None),
            "index_kpool": gguf.get("attention.indexer.kpool"),
            "index_kpool_always_select_tail": gguf.get(
                "attention.indexer.kpool_select_tail", bool, True
            ),
            "hc_mult": gguf.get("hyper_connection.count"),
            "hc_sinkhorn_iters": gguf.get("hyper_connection.sinkhorn_iterations"),
            "hc_eps": gguf.get("hyper_connection.epsilon", float),
        }

    def adapt_gguf(self, index: Index) -> Index:
        index = unfused_kda(index, self.linear_num_heads * self.linear_head_dim)
        return index.changed("decay_rate", Mapped("neg"))


class StreamBlock(Block):
    def __init__(self, config: Glm5Next, rope: Rope, scope: Scope, index: int) -> None:
        super().__init__(config, rope, scope, index)
        sizes = (config.hidden_size, config.hc_mult, config.hc_sinkhorn_iters)
        shape = HyperShape(*sizes, config.hc_eps, config.rms_norm_eps)
        self._around_mixer = HyperConnection(scope, "hc_attn", shape)
        self._around_feed_forward = HyperConnection(scope, "hc_ffn", shape)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        blend, mix = self._around_mixer.read(ops, x)
        update = self._mixer(ops, blend, self._attention_norm, None, batch, carried)
        x = self._around_mixer.write(ops, x, update, mix)
        blend, mix = self._around_feed_forward.read(ops, x)
        update = self._feed_forward(ops, blend, self._feed_forward_norm, None, batch)
        return self._around_feed_forward.write(ops, x, update, mix)
