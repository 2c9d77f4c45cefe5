"""MiniMax-M2: queries and keys are normed over all heads, and experts are scored by a sigmoid."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import NUMBERED, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.llama import Llama
from outrider.ops.types import Routing
from outrider.validation import Positive


class MiniMaxM2(Llama, kw_only=True):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    gguf_architectures = ("minimax-m2",)
    gguf_names = (
        Llama.gguf_names
        | expert_names("block_sparse_moe", *NUMBERED)
        | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}
    )
    gguf_interleaves_rope = False
    aliases = {"num_experts": "num_local_experts"}
    defaults = {
        "max_position_embeddings": 196608,
        "rope_parameters": {"rope_theta": 5e6},
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    assumed = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
    }
    other_keys = """rotary_dim attn_type_list use_mtp num_mtp_modules mtp_transformer_layers
        mlp_intermediate_size shared_moe_mode"""

    num_local_experts: Positive
    num_experts_per_tok: Positive

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="all heads")

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        scope, count = layer / "block_sparse_moe", self.num_local_experts
        shape = ExpertShape(
            self.hidden_size, self.intermediate_size, count, self.activation, NUMBERED
        )
        routing = Routing(self.num_experts_per_tok, "sigmoid", normalize=True)
        return MixtureOfExperts(
            scope, shape, routing, scope.table("e_score_correction_bias", count)
        )

    @classmethod
    def complete(cls, config: Config) -> Config:
        if not all(config.get("attn_type_list") or ()):
            raise ValueError("config.json: attn_type_list has linear attention, as M2 has not")
        if rotary := config.get("rotary_dim"):
            share = {"partial_rotary_factor": rotary / config["head_dim"]}
            config["rope_parameters"] = share | config["rope_parameters"]
        return super().complete(config)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        gguf.assume("expert_gating_func", GATING["sigmoid"])
        return super().from_gguf(gguf) | gguf.experts()
