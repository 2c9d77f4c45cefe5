"""Step 3.5 and 3.7 Flash: more query heads in the sliding layers, a gate on each, and experts."""

import math
from dataclasses import replace
from typing import Literal

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.mlp import MLP
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names, shared_expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.gemma2 import AboveZero
from outrider.models.local_global import FULL, SLIDING, LocalGlobal, settings_of
from outrider.ops.types import SWIGLU, Activation, Curve, Routing
from outrider.validation import Positive

# These lists also have entries for the draft layers.
PER_LAYER = ("layer_types", "mlp_layer_types", "swiglu_limits", "swiglu_limits_shared")


def limited_after(limits: list[float | None] | None, index: int) -> Activation:
    """min(silu(gate), limit) is silu(min(gate, x)), for the x at which silu reaches the limit."""
    if not (limits and index < len(limits) and (limit := limits[index])):
        return SWIGLU
    low, high = limit, limit + 1
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if middle / (1 + math.exp(-middle)) < limit else (low, middle)
    return Activation(limit=high, up=Curve(limit=limit))


class Step3p5(LocalGlobal, kw_only=True):
    model_type = "step3p5"
    architecture = "Step3p5ForCausalLM"
    other_types = ("step3p7",)
    gguf_architectures = ("step35",)
    gguf_names = (
        LocalGlobal.gguf_names
        | DRAFT_NAMES
        | expert_names("moe", *PROJECTIONS)
        | shared_expert_names("moe.shared_experts")
        | {"attn_gate": "self_attn.g_proj", "exp_probs_b.bias": "moe.router_bias"}
    )
    gguf_varying = ("attention.head_count",)
    period = 1
    rope_defaults = {FULL: {"rope_theta": 1e4}, SLIDING: {"rope_theta": 1e4}}
    aliases = {
        "num_attention_groups": "num_key_value_heads",
        "num_experts": "n_routed_experts",
        "moe_num_experts": "n_routed_experts",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dims": "share_expert_dim",
    }
    defaults = {
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "sliding_window": None,
    }
    assumed = {
        **dict.fromkeys(("use_moe", "use_moe_router_bias", "norm_expert_weight"), True),
        **dict.fromkeys(("use_qk_norm", "use_head_wise_attn_gate", "zero_centered"), True),
        **dict.fromkeys(("moe_router_activation", "scoring_func"), "sigmoid"),
        "att_impl_type": "GQA",
        "sink": False,
        "use_rope_layers": [],
        "yarn_only_types": [FULL],
        "n_shared_experts": 1,
    }
    other_keys = """attention_other_setting per_layer_config partial_rotary_factors moe_layers_enum
        moe_layer_freq first_k_dense_replace moe_every_n_layer moe_layer_offset need_fp32_gate
        max_seq_len num_local_experts mtp_layer_types mtp_mlp_layer_types"""

    num_sliding_attention_heads: Positive
    query_pre_attn_scalar: AboveZero
    mlp_layer_types: list[Literal["dense", "sparse"]]
    moe_intermediate_size: Positive
    share_expert_dim: Positive = 1280
    n_routed_experts: Positive = 288
    num_experts_per_tok: Positive = 8
    moe_router_scaling_factor: float = 1.0
    swiglu_limits: list[float | None] | None = None
    swiglu_limits_shared: list[float | None] | None = None

    def attention_shape(self, index: int) -> AttentionShape:
        shape, slides = super().attention_shape(index), self.layer_types[index] == SLIDING
        return replace(
            shape,
            heads=self.num_sliding_attention_heads if slides else shape.heads,
            score_scale=self.query_pre_attn_scalar**-0.5,
            qk_norm="each head",
            gate="each head",
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        width, dense = self.hidden_size, limited_after(self.swiglu_limits_shared, index)
        if self.mlp_layer_types[index] == "dense":
            return MLP(layer / "mlp", width, self.intermediate_size, self.mlp_bias, dense)
        scope, count = layer / "moe", self.n_routed_experts
        shape = ExpertShape(
            width, self.moe_intermediate_size, count, limited_after(self.swiglu_limits, index)
        )
        shape = replace(shape, shared=self.share_expert_dim, shared_activation=dense)
        routing = Routing(self.num_experts_per_tok, "sigmoid", True, self.moe_router_scaling_factor)
        return MixtureOfExperts(scope, shape, routing, scope.table("router_bias", count))

    def adapt_safetensors(self, index: Index) -> Index:
        index = index.replaced({r"\.share_expert\.": ".moe.shared_experts."})
        for name in PROJECTIONS:
            index = index.unstacked(
                f"moe.{name}", f"moe.experts.{{}}.{name}", self.n_routed_experts
            )
        norms = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "model.norm")
        return index.centered(*norms)

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers = config["num_hidden_layers"]
        config |= {key: config[key][:layers] for key in PER_LAYER if config.get(key)}
        config["layer_types"] = config.get("layer_types") or [FULL] * layers
        other = config.get("attention_other_setting") or {}
        if config.get("per_layer_config"):
            other = settings_of(config, SLIDING, "num_attention_heads")
        heads = other.get("num_attention_heads", config["num_attention_heads"])
        usual = {
            "num_sliding_attention_heads": heads,
            "mlp_layer_types": _sparse_layers(config),
            "query_pre_attn_scalar": config["head_dim"],
        }
        config |= {key: config.get(key) or value for key, value in usual.items()}
        return super().complete(config | {"rope_parameters": _ropes(config)})

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        gguf.assume("expert_gating_func", GATING["sigmoid"], 0)
        gguf.assume("moe_every_n_layers", 1)
        config, routing = super().from_gguf(gguf), gguf.routing()
        if not routing["norm_topk_prob"]:
            raise ValueError("its experts' weights are not normalised, which is not supported")
        heads = gguf.by_layer_type("attention.head_count", config["layer_types"])
        # No key says that full layers turn half of a head. Their factors are padded to all of it.
        full = config["rope_parameters"][FULL]
        full["partial_rotary_factor"] /= 2
        for key in full.keys() & {"short_factor", "long_factor"}:
            full[key] = full[key][: config["head_dim"] // 4]
        return config | {
            "num_attention_heads": heads[FULL],
            "num_sliding_attention_heads": heads[SLIDING],
            "mlp_layer_types": gguf.sparse_layers(),
            "moe_intermediate_size": gguf.expert_width,
            "share_expert_dim": gguf.get("expert_shared_feed_forward_length"),
            "n_routed_experts": routing["n_routed_experts"],
            "num_experts_per_tok": routing["num_experts_per_tok"],
            "moe_router_scaling_factor": routing["routed_scaling_factor"],
            "swiglu_limits": gguf.get("swiglu_clamp_exp", list[float], None),
            "swiglu_limits_shared": gguf.get("swiglu_clamp_shexp", list[float], None),
        }


def _sparse_layers(config: Config) -> list[str]:
    layers, listed = range(config["num_hidden_layers"]), config.get("moe_layers_enum")
    if listed is not None:
        sparse = {int(x) for x in (listed.split(",") if isinstance(listed, str) else listed)}
    elif flags := config.get("moe_layer_freq"):
        sparse = {index for index in layers if flags[index]}
    else:
        sparse = set(layers[config.get("first_k_dense_replace", 3) :])
    return ["sparse" if index in sparse else "dense" for index in layers]


def _ropes(config: Config) -> Config:
    """Released configs list a base and a share for each layer."""
    given, kinds = config["rope_parameters"], config["layer_types"]
    if given.keys() & {FULL, SLIDING}:
        return given
    thetas, shares = given.get("rope_theta", 1e4), config.get("partial_rotary_factors")
    thetas = thetas if isinstance(thetas, list) else [thetas] * len(kinds)
    settings = set(zip(kinds, thetas, shares or [1.0] * len(kinds)))
    ropes = {
        x: {"rope_theta": theta, "partial_rotary_factor": share} for x, theta, share in settings
    }
    if len(settings) > len(ropes):
        raise ValueError("config.json: layers of one type differ in their RoPE")
    return ropes | {key: value for key, value in given.items() if key != "rope_theta"}
