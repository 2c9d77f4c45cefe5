"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.local_global import periodic
from outrider.models.mistral import Mistral
from outrider.ops.types import Activation, Curve, Routing
from outrider.validation import Positive

USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
USUAL_ROPE |= {"truncate": False, "original_max_position_embeddings": 4096}


def openai_swiglu(limit: float) -> Activation:
    return Activation("quick_gelu", limit=limit, up=Curve("plus_one", limit))


class GptOss(Mistral, kw_only=True):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    gguf_architectures = ("gpt-oss",)
    gguf_names = (
        Mistral.gguf_names
        | expert_names("mlp", *PROJECTIONS)
        | {
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
        }
    )
    gguf_interleaves_rope = False
    aliases = {"num_experts": "num_local_experts"}
    defaults = {
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 150000.0},
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
    }
    assumed = {"swiglu_alpha": 1.702}
    other_keys = "experts_per_token initial_context_length"

    num_local_experts: Positive = 128
    num_experts_per_tok: Positive = 4
    swiglu_limit: float = 7.0

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), sinks=True)

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        sizes = (self.hidden_size, self.intermediate_size, self.num_local_experts)
        shape = ExpertShape(*sizes, openai_swiglu(self.swiglu_limit), bias=True)
        routing = Routing(self.num_experts_per_tok, "softmax", normalize=True)
        return MixtureOfExperts(layer / "mlp", shape, routing)

    def adapt_safetensors(self, index: Index) -> Index:
        index, inner = index.replaced({r"\.router\.": ".gate."}), self.intermediate_size
        return index.with_experts_apart(self.num_local_experts, inner, groups=inner)

    @classmethod
    def complete(cls, config: Config) -> Config:
        if "rope_type" not in (rope := config["rope_parameters"]):
            config["rope_parameters"] = USUAL_ROPE | rope
        return super().complete(config) | {"layer_types": periodic(config, 2)}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf) | gguf.experts()
        # Most files were converted before there was a key for this.
        config["rope_parameters"]["truncate"] = gguf.get("rope.scaling.yarn_truncate", bool, False)
        return config | {"layer_types": gguf.layer_types(2)}
