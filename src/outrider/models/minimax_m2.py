"""MiniMax-M2: queries and keys are normed over all heads, and experts are scored by a sigmoid."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.experts import NUMBERED, ExpertShape, MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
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
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | gguf.experts()
