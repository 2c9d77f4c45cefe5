"""DeepSeek-V2: V3's layers, with experts that a softmax scores and no bias sways."""

from outrider.layers.expert_mlps import ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.modeling.family import Config
from outrider.models.deepseek_v3 import DeepseekV3
from outrider.ops.types import Routing

SOFTMAX, SIGMOID = GATING["softmax"], GATING["sigmoid"]


class DeepseekV2(DeepseekV3, kw_only=True):
    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"
    gguf_architectures = DeepseekV3.gguf_architectures
    defaults = {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
        **dict.fromkeys(
            ("num_experts_per_tok", "n_group", "topk_group", "num_nextn_predict_layers")
        ),
    }
    assumed = {"scoring_func": "softmax", "norm_topk_prob": False}

    topk_method: str | None = None

    def experts(self, scope: Scope, shape: ExpertShape, chosen: int) -> MixtureOfExperts:
        is_grouped = self.topk_method == "group_limited_greedy"
        groups = (self.n_group or 1, self.topk_group or 1) if is_grouped else (1, 1)
        routing = Routing(
            chosen, "softmax", False, self.routed_scaling_factor, *groups, ranked_by=1
        )
        return MixtureOfExperts(scope, shape, routing)

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        implied = SIGMOID if gguf.has_tensor(".exp_probs_b.") else SOFTMAX
        return (gguf.count("expert_gating_func") or implied) != SIGMOID

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        if config["norm_topk_prob"]:
            raise ValueError("its experts are routed neither as DeepSeek-V2's nor as V3's")
        return config | {
            "topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy"
        }
