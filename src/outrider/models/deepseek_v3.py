"""DeepSeek-V3 and R1, and Kimi-K2: latent attention, experts, and a draft layer."""

from functools import partial
from typing import ClassVar, Literal

from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.latent_attention import IndexShape, LatentAttention, LatentShape
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names, shared_expert_names
from outrider.modeling.block import GGUF_BLOCK, Block, BlockFamily, FeedForward
from outrider.modeling.decoder import Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config, Names
from outrider.modeling.mtp import Mtp
from outrider.ops.types import SWIGLU, Activation, Routing
from outrider.validation import Count, Positive


class DeepseekV3(BlockFamily, kw_only=True):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    other_types: ClassVar[Names] = ("kimi_k2", "kimi_k25")
    gguf_architectures: ClassVar[Names] = ("deepseek2",)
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
    aliases = {"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"}
    defaults = {
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_theta": 1e4},
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }
    assumed = {"scoring_func": "sigmoid", "moe_layer_freq": 1}
    other_keys = "num_key_value_heads head_dim qk_head_dim topk_method moe_router_dtype"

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
        rotary = gguf.get("rope.dimension_count", Count)
        gguf.assume("expert_gating_func", 0, GATING["softmax"], GATING["sigmoid"])
        config = gguf.common() | gguf.routing()
        return config | {
            "num_key_value_heads": gguf.get("attention.head_count"),
            "q_lora_rank": gguf.count("attention.q_lora_rank") or None,
            "kv_lora_rank": gguf.get("attention.kv_lora_rank"),
            "qk_nope_head_dim": key - rotary,
            "qk_rope_head_dim": rotary,
            "v_head_dim": value,
            "first_k_dense_replace": gguf.count("leading_dense_block_count"),
        }
