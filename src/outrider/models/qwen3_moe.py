"""Qwen3 with experts."""

from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.qwen3 import Qwen3
from outrider.ops.types import Routing
from outrider.validation import Positive


class Qwen3Moe(Qwen3, kw_only=True):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    other_types = ("qwen3_vl_moe", "qwen3_vl_moe_text")
    gguf_architectures = ("qwen3moe", "qwen3vlmoe")
    gguf_names = Qwen3.gguf_names | expert_names("mlp", *PROJECTIONS)
    aliases = {"num_experts": "num_local_experts"}
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    }
    assumed = {"shared_expert_intermediate_size": 0, "use_qk_norm": True, "qkv_bias": False}

    num_local_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    norm_topk_prob: bool
    decoder_sparse_step: Positive
    mlp_only_layers: list[int]

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().feed_forward(layer, index)
        sizes = (self.hidden_size, self.moe_intermediate_size, self.num_local_experts)
        routing = Routing(self.num_experts_per_tok, "softmax", self.norm_topk_prob)
        return MixtureOfExperts(layer / "mlp", ExpertShape(*sizes, self.activation), routing)

    def adapt(self, index: Index) -> Index:
        return index.with_experts_apart(self.num_local_experts, self.moe_intermediate_size)

    @classmethod
    def complete(cls, config: Config) -> Config:
        config = super().complete(config) | {"mlp_only_layers": config.get("mlp_only_layers") or []}
        if str(config.get("text_type")).startswith("qwen3_vl"):  # which has no such choice
            config["norm_topk_prob"] = True
        return config

    @classmethod
    def usual_layers(cls, config: Config) -> None:
        """A window is for them all."""

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | {
            "num_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.expert_width,
            "norm_topk_prob": True,
        }
