"""DeepSeek-V3 and R1, and Kimi-K2: latent attention, experts, and a draft layer."""

from functools import partial
from typing import Literal

from outrider.layers.experts import PROJECTIONS, ExpertShape, MixtureOfExperts
from outrider.layers.latent_attention import IndexShape, LatentAttention, LatentShape
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names, shared_expert_names
from outrider.modeling.block import GGUF_BLOCK, Block, BlockFamily, FeedForward
from outrider.modeling.decoder import Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.modeling.mtp import Mtp
from outrider.ops.types import SWIGLU, Activation, Routing
from outrider.validation import Count, Positive


class DeepseekV3(BlockFamily, kw_only=True):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    wrappers = ("kimi_k25",)
    gguf_architectures = ("deepseek2",)
    gguf_names = (
        GGUF_BLOCK
        | DRAFT_NAMES
        | expert_names("mlp", *PROJECTIONS)
        | shared_expert_names("mlp.shared_experts")
        | {
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b.weight": "self_attn.kv_b_proj.keys",
            "attn_v_b.weight": "self_attn.kv_b_proj.values",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        }
    )

    hidden_act: Literal["silu", "swish"]
    rope_parameters: RopeSettings
    rope_interleave: bool = True
    attention_bias: bool = False
    num_attention_heads: Positive
    q_lora_rank: Positive | None
    kv_lora_rank: Positive
    qk_nope_head_dim: Positive
    qk_rope_head_dim: Positive
    v_head_dim: Positive

    intermediate_size: Positive
    mlp_bias: bool = False
    first_k_dense_replace: Count
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Positive
    n_routed_experts: Positive
    n_shared_experts: Count | None
    num_experts_per_tok: Positive | None
    n_group: Positive | None
    topk_group: Positive | None
    norm_topk_prob: bool
    routed_scaling_factor: float

    @property
    def activation(self) -> Activation:
        return SWIGLU

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.qk_rope_head_dim, self.max_position_embeddings)

    def latent_shape(self) -> LatentShape:
        return LatentShape(
            self.hidden_size,
            self.num_attention_heads,
            self.q_lora_rank,
            self.kv_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
            self.attention_bias,
            self.rope_interleave,
        )

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> LatentAttention:
        shape = self.latent_shape()
        return LatentAttention(layer / "self_attn", rope, shape, inputs, self.indexer(index))

    def indexer(self, index: int) -> IndexShape | None:
        return None

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, kinds, width = layer / "mlp", self.mlp_layer_types or [], self.hidden_size
        is_dense = (
            kinds[index] == "dense" if index < len(kinds) else index < self.first_k_dense_replace
        )
        if is_dense or self.num_experts_per_tok is None:
            return MLP(scope, width, self.intermediate_size, self.mlp_bias, self.activation)
        inner, shared = self.moe_intermediate_size, self.n_shared_experts or 0
        shape = ExpertShape(
            width, inner, self.n_routed_experts, self.activation, shared=shared * inner
        )
        return self.experts(scope, shape, self.num_experts_per_tok)

    def experts(self, scope: Scope, shape: ExpertShape, chosen: int) -> MixtureOfExperts:
        scale, groups = self.routed_scaling_factor, (self.n_group or 1, self.topk_group or 1)
        routing = Routing(chosen, "sigmoid", self.norm_topk_prob, scale, *groups)
        bias = scope.table("gate.e_score_correction_bias", shape.count)
        return MixtureOfExperts(scope, shape, routing, bias)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        index = self.num_hidden_layers
        layer = partial(Block, self, index=index)
        return Mtp(target, f"model.layers.{index}.", self.rope(), layer)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        # Files with the expansion in two parts give the latent's sizes under the plain keys.
        key, value = (
            gguf.count(f"attention.{part}_length_mla") or gguf.get(f"attention.{part}_length")
            for part in ("key", "value")
        )
        rotary, groups = gguf.get("rope.dimension_count", Count), gguf.count("expert_group_count")
        return gguf.common() | {
            "num_key_value_heads": gguf.get("attention.head_count"),
            "q_lora_rank": gguf.count("attention.q_lora_rank") or None,
            "kv_lora_rank": gguf.get("attention.kv_lora_rank"),
            "qk_nope_head_dim": key - rotary,
            "qk_rope_head_dim": rotary,
            "v_head_dim": value,
            "first_k_dense_replace": gguf.count("leading_dense_block_count"),
            "moe_intermediate_size": gguf.expert_width,
            "n_routed_experts": gguf.count("expert_count") or 1,
            "n_shared_experts": gguf.count("expert_shared_count"),
            "num_experts_per_tok": gguf.count("expert_used_count") or 1,
            "n_group": groups or 1,
            "topk_group": gguf.count("expert_group_used_count") or groups or 1,
            "norm_topk_prob": gguf.get("expert_weights_norm", bool, False),
            "routed_scaling_factor": gguf.get("expert_weights_scale", float, 0.0) or 1.0,
        }
