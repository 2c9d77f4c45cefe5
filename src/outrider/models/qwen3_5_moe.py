"""Qwen3.5 and 3.6 with experts, and a gated one that every token uses."""

from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names, shared_expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.qwen3_5 import Qwen3_5
from outrider.ops.types import Routing
from outrider.validation import Count, Positive


class Qwen3_5Moe(Qwen3_5, kw_only=True):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    other_types = ("qwen3_5_moe",)
    gguf_architectures = ("qwen35moe",)
    gguf_names = (
        Qwen3_5.gguf_names
        | expert_names("mlp", *PROJECTIONS)
        | shared_expert_names("mlp.shared_expert")
        | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
    )
    defaults = {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "shared_expert_intermediate_size": 512,
    }

    intermediate_size: Count = 0  # no layer is dense
    num_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    shared_expert_intermediate_size: Positive
    norm_topk_prob: bool = True

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        shape = ExpertShape(
            self.hidden_size,
            self.moe_intermediate_size,
            self.num_experts,
            shared=self.shared_expert_intermediate_size,
            shared_name="shared_expert",
            shared_gate="shared_expert_gate",
        )
        routing = Routing(self.num_experts_per_tok, "softmax", self.norm_topk_prob)
        return MixtureOfExperts(layer / "mlp", shape, routing)

    def adapt(self, index: Index) -> Index:
        return super().adapt(index).with_experts_apart(self.num_experts, self.moe_intermediate_size)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        shared = gguf.count("expert_shared_feed_forward_length") or config["intermediate_size"]
        return config | {
            "num_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.expert_width,
            "shared_expert_intermediate_size": shared,
        }
