"""Mixtral: Mistral with experts."""

from outrider.layers.expert_mlps import NUMBERED, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.mistral import Mistral
from outrider.ops.types import Routing
from outrider.validation import Positive


class Mixtral(Mistral, kw_only=True):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    gguf_architectures = Mistral.gguf_architectures
    gguf_names = Mistral.gguf_names | expert_names("block_sparse_moe", *NUMBERED)
    aliases = {"num_experts": "num_local_experts"}
    defaults = {
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e6},
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    num_local_experts: Positive
    num_experts_per_tok: Positive

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        sizes = (self.hidden_size, self.intermediate_size, self.num_local_experts)
        shape = ExpertShape(*sizes, self.activation, NUMBERED)
        routing = Routing(self.num_experts_per_tok, "softmax", normalize=True)
        return MixtureOfExperts(layer / "block_sparse_moe", shape, routing)

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        return gguf.has_tensor(".ffn_gate_inp.")  # a dense file may give a count of experts too

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | gguf.experts()
