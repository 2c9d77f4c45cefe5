"""DeepSeek-V2, V3 and V3.2, and the families that share their shape: Kimi-K2 and GLM's DSA."""

from typing import Literal

from outrider.layers.experts import ExpertShape, MixtureOfExperts
from outrider.layers.latent_attention import IndexShape, LatentAttention, LatentShape
from outrider.layers.mlp import GatedMLP
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.modeling.block import BlockConfig, FeedForward
from outrider.ops.sparse import Routing
from outrider.validation import Count, Positive


class DeepseekConfig(BlockConfig, kw_only=True):
    model_type: str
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
    topk_method: str | None = None
    norm_topk_prob: bool
    routed_scaling_factor: float

    index_topk: Positive | None = None
    index_n_heads: Positive = 64
    index_head_dim: Positive = 128
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: Positive = 1
    index_skip_topk_offset: int = 2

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
        indexer = None
        if self.model_type in ("deepseek_v32", "glm_moe_dsa") and self.index_topk:
            sizes = (self.index_n_heads, self.index_head_dim, self.index_topk)
            indexer = IndexShape(*sizes, self._reuses_selection(index))
        interleaved = self.model_type == "glm_moe_dsa"
        return LatentAttention(layer / "self_attn", rope, shape, inputs, indexer, interleaved)

    def _reuses_selection(self, index: int) -> bool:
        if index >= self.num_hidden_layers:  # a draft layer
            return False
        if kinds := self.indexer_types or self.index_topk_pattern:
            reuses = index < len(kinds) and kinds[index] in ("shared", "S")
        else:
            reuses = max(index - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0
        if reuses and index == 0:
            raise ValueError("config.json: the first layer has no earlier top-k to reuse")
        return reuses

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, kinds = layer / "mlp", self.mlp_layer_types or []
        is_dense = (
            kinds[index] == "dense" if index < len(kinds) else index < self.first_k_dense_replace
        )
        if is_dense or self.num_experts_per_tok is None:
            return GatedMLP(scope, self.hidden_size, self.intermediate_size, self.mlp_bias)
        count, chosen, scale = (
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.routed_scaling_factor,
        )
        shape = ExpertShape(
            self.hidden_size, self.moe_intermediate_size, count, self.n_shared_experts or 0
        )
        groups = (self.n_group or 1, self.topk_group or 1)
        if self.model_type == "deepseek_v2":
            groups = groups if self.topk_method == "group_limited_greedy" else (1, 1)
            return MixtureOfExperts(
                scope, shape, Routing(chosen, "softmax", False, scale, *groups, 1)
            )
        routing = Routing(chosen, "sigmoid", self.norm_topk_prob, scale, *groups)
        return MixtureOfExperts(
            scope, shape, routing, scope.table("gate.e_score_correction_bias", count)
        )
