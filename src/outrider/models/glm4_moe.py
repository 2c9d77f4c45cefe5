"""GLM-4.5 to 4.7: grouped-query attention, with DeepSeek-V3's experts and its draft layer."""

from dataclasses import replace
from functools import partial

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names, shared_expert_names
from outrider.loading.index import Index
from outrider.modeling.block import Block, FeedForward
from outrider.modeling.decoder import Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.modeling.mtp import Mtp
from outrider.models.llama import Llama
from outrider.ops.types import Routing
from outrider.validation import Count, Positive


class Glm4Moe(Llama, kw_only=True):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    other_types = ("glm4v_moe", "glm4v_moe_text")
    gguf_architectures = ("glm4moe",)
    gguf_names = (
        Llama.gguf_names
        | DRAFT_NAMES
        | expert_names("mlp", *PROJECTIONS)
        | shared_expert_names("mlp.shared_experts")
        | {
            "post_attention_norm": "post_attention_layernorm",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        }
    )
    gguf_interleaves_rope = False
    aliases = {"num_local_experts": "n_routed_experts"}
    assumed = {"scoring_func": "sigmoid"}
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
        "num_key_value_heads": 8,
        "num_nextn_predict_layers": 1,
    }
    other_keys = "qk_layernorm"

    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive
    n_routed_experts: Positive = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Positive = 8
    n_group: Positive = 1
    topk_group: Positive = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(
            super().attention_shape(index),
            output_bias=False,
            qk_norm="each head" if self.use_qk_norm else None,
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        if index < self.first_k_dense_replace:
            return super().feed_forward(layer, index)
        scope, inner, count = layer / "mlp", self.moe_intermediate_size, self.n_routed_experts
        shape = ExpertShape(
            self.hidden_size, inner, count, self.activation, shared=self.n_shared_experts * inner
        )
        rule = (self.norm_topk_prob, self.routed_scaling_factor, self.n_group, self.topk_group)
        bias = scope.table("gate.e_score_correction_bias", count)
        return MixtureOfExperts(
            scope, shape, Routing(self.num_experts_per_tok, "sigmoid", *rule), bias
        )

    def declare_mtp(self, target: Decoder) -> DraftHead:
        index = self.num_hidden_layers
        return Mtp(target, f"model.layers.{index}.", self.rope(), partial(Block, self, index=index))

    def adapt_safetensors(self, index: Index) -> Index:
        return index.with_experts_apart(self.n_routed_experts, self.moe_intermediate_size)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        gguf.assume("expert_gating_func", GATING["sigmoid"], 0)
        config = super().from_gguf(gguf) | gguf.routing()
        return config | {
            "attention_bias": gguf.has_tensor(".attn_k.bias") or gguf.has_tensor(".attn_qkv.bias"),
            "use_qk_norm": gguf.has_tensor(".attn_q_norm."),
            "first_k_dense_replace": gguf.count("leading_dense_block_count"),
        }
