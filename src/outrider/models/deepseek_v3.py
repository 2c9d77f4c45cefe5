"""DeepSeek-V3 and R1, and Kimi-K2: latent attention, experts, and a draft layer."""

from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.experts import PROJECTIONS, ExpertShape, MixtureOfExperts
from outrider.layers.latent_attention import IndexShape, LatentAttention, LatentShape
from outrider.layers.mlp import GatedMLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.modeling.block import GGUF_BLOCK, Block, BlockFamily, FeedForward
from outrider.modeling.decoder import OUTPUT, Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.ops.interface import Ops
from outrider.ops.types import Routing
from outrider.validation import Count, Positive


class DeepseekV3(BlockFamily, kw_only=True):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    wrappers = ("kimi_k25",)
    gguf_architectures = ("deepseek2",)
    gguf_names = (
        GGUF_BLOCK
        | expert_names("mlp", *PROJECTIONS)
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
            "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
            "ffn_up_shexp": "mlp.shared_experts.up_proj",
            "ffn_down_shexp": "mlp.shared_experts.down_proj",
            "nextn.eh_proj": "eh_proj",
            "nextn.enorm": "enorm",
            "nextn.hnorm": "hnorm",
            "nextn.embed_tokens": "embed_tokens",
            "nextn.shared_head_head": "shared_head.head",
            "nextn.shared_head_norm": "shared_head.norm",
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

    def rope(self) -> Rope:
        return Rope(self.rope_parameters, self.qk_rope_head_dim, self.max_position_embeddings)

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> LatentAttention:
        shape = LatentShape(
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
        return LatentAttention(layer / "self_attn", rope, shape, inputs, self.indexer(index))

    def indexer(self, index: int) -> IndexShape | None:
        return None

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, kinds, width = layer / "mlp", self.mlp_layer_types or [], self.hidden_size
        is_dense = (
            kinds[index] == "dense" if index < len(kinds) else index < self.first_k_dense_replace
        )
        if is_dense or self.num_experts_per_tok is None:
            return GatedMLP(scope, width, self.intermediate_size, self.mlp_bias)
        inner, shared = self.moe_intermediate_size, self.n_shared_experts or 0
        shape = ExpertShape(width, inner, self.n_routed_experts, shared=shared)
        return self.experts(scope, shape, self.num_experts_per_tok)

    def experts(self, scope: Scope, shape: ExpertShape, chosen: int) -> MixtureOfExperts:
        scale, groups = self.routed_scaling_factor, (self.n_group or 1, self.topk_group or 1)
        routing = Routing(chosen, "sigmoid", self.norm_topk_prob, scale, *groups)
        bias = scope.table("gate.e_score_correction_bias", shape.count)
        return MixtureOfExperts(scope, shape, routing, bias)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        return Mtp(self, target)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        # Files with the expansion in two parts give the latent's sizes under the plain keys.
        key, value = (
            gguf.count(f"attention.{part}_length_mla") or gguf.get(f"attention.{part}_length")
            for part in ("key", "value")
        )
        rotary, groups = gguf.get("rope.dimension_count"), gguf.count("expert_group_count")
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


class Mtp(DraftHead):
    """Its states are normed: the target's after its final norm, and its own after its own."""

    def __init__(self, config: DeepseekV3, target: Decoder) -> None:
        width, epsilon, index = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
        self.scope = scope = Scope(f"model.layers.{index}.")
        self.rope, self.input_widths = config.rope(), {OUTPUT: width, "state": width}
        self.embedding, self.output = target.embedding.whole, target.lm_head.whole
        self._target_norm = target.norm
        self._token_norm = scope.norm("enorm", width, epsilon)
        self._state_norm = scope.norm("hnorm", width, epsilon)
        self._merge = scope.linear(2 * width, "sensitive", eh_proj=width)
        self._layer = Block(config, self.rope, scope, index)
        self._norm = scope.norm("shared_head.norm", width, epsilon)
        # Copies of the target's
        scope.spare_prefixes += [f"{scope.prefix}embed_tokens.", f"{scope.prefix}shared_head.head."]

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        state = self._target_norm(ops, batch.received[OUTPUT])
        self._layer.store(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        x = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        state = self._norm(ops, x)
        return {"logits": self.output(ops, state), "state": state}

    def _input(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        both = ops.join((tokens, self._token_norm.norm), (state, self._state_norm.norm))
        return self._merge(ops, both)
