"""Granite with experts, which its checkpoints keep in one stack for each layer."""

from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.granite import Granite
from outrider.ops.types import Routing
from outrider.validation import Positive


class GraniteMoe(Granite, kw_only=True):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    gguf_architectures = ("granitemoe",)
    gguf_names = Granite.gguf_names | expert_names("block_sparse_moe", *PROJECTIONS)
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

    num_local_experts: Positive
    num_experts_per_tok: Positive

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        sizes = (self.hidden_size, self.intermediate_size, self.num_local_experts)
        shape = ExpertShape(*sizes, self.activation)
        # A softmax over the chosen experts equals one over all of them, normalised.
        routing = Routing(self.num_experts_per_tok, "softmax", True, self.residual_multiplier)
        return MixtureOfExperts(layer / "block_sparse_moe", shape, routing)

    def adapt(self, index: Index) -> Index:
        count, inner = self.num_local_experts, self.intermediate_size
        return (
            index.renamed(lambda name: name.replace(".router.layer.", ".gate."))
            .unstacked("input_linear", "experts.{}.gate_up_proj", count)
            .unstacked("output_linear", "experts.{}.down_proj", count)
            .split("gate_up_proj", gate_proj=inner, up_proj=inner)
        )

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | gguf.experts()
