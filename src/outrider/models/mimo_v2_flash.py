"""MiMo-V2-Flash: short windows with sinks, values that are narrower than keys, and experts."""

from dataclasses import replace
from typing import Literal

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.local_global import FULL, SLIDING, LocalGlobal
from outrider.ops.types import Routing
from outrider.validation import Positive

ROTARY = {"partial_rotary_factor": 0.334}


class MiMoV2Flash(LocalGlobal, kw_only=True):
    model_type = "mimo_v2_flash"
    architecture = "MiMoV2FlashForCausalLM"
    gguf_architectures = ("mimo2",)
    gguf_names = (
        LocalGlobal.gguf_names
        | DRAFT_NAMES
        | expert_names("mlp", *PROJECTIONS)
        | {
            "attn_sinks.weight": "self_attn.sinks",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
            "layer_output_norm": "final_layernorm",  # of a draft layer
        }
    )
    gguf_varying = ("attention.head_count_kv",)
    period = 6
    rope_defaults = {FULL: {"rope_theta": 5e6} | ROTARY, SLIDING: {"rope_theta": 1e4} | ROTARY}
    aliases = {"layernorm_epsilon": "rms_norm_eps", "num_local_experts": "n_routed_experts"}
    defaults = {
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 4,
        "head_dim": 192,
        "sliding_window": 129,
    }
    assumed = {
        "scoring_func": "sigmoid",
        "n_shared_experts": 0,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }
    # The tensors' shapes show whether the sliding layers' sizes are the others'.
    other_keys = """hybrid_layer_pattern moe_layer_freq sliding_window_size attention_chunk_size
        topk_method swa_rope_theta swa_num_attention_heads swa_head_dim swa_v_head_dim"""

    v_head_dim: Positive = 128
    swa_num_key_value_heads: Positive
    attention_value_scale: float | None = 0.707
    mlp_layer_types: list[Literal["dense", "sparse"]]
    moe_intermediate_size: Positive
    n_routed_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    n_group: Positive = 1
    topk_group: Positive = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float | None = 1.0

    def __post_init__(self) -> None:
        if self.v_head_dim > self.head_size:
            raise ValueError("v_head_dim may not be over head_dim")

    def attention_shape(self, index: int) -> AttentionShape:
        shape, slides = super().attention_shape(index), self.layer_types[index] == SLIDING
        return replace(
            shape,
            kv_heads=self.swa_num_key_value_heads if slides else shape.kv_heads,
            sinks=slides,
            value_size=self.v_head_dim,
            output_bias=False,
            output_scale=self.attention_value_scale or 1.0,
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        if self.mlp_layer_types[index] == "dense":
            return super().feed_forward(layer, index)
        scope, count = layer / "mlp", self.n_routed_experts
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size, count, self.activation)
        rule = (self.norm_topk_prob, self.routed_scaling_factor or 1, self.n_group, self.topk_group)
        bias = scope.table("gate.e_score_correction_bias", count)
        return MixtureOfExperts(
            scope, shape, Routing(self.num_experts_per_tok, "sigmoid", *rule), bias
        )

    def adapt_safetensors(self, index: Index) -> Index:
        return index.replaced({r"attention_sink_bias$": "sinks", r"^model\.mtp\.": "mtp."})

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers = range(config["num_hidden_layers"])
        slides = config.get("hybrid_layer_pattern") or [n and (n + 1) % cls.period for n in layers]
        sparse = config.get("moe_layer_freq") or layers
        usual = {
            "layer_types": [SLIDING if each else FULL for each in slides],
            "mlp_layer_types": ["sparse" if each else "dense" for each in sparse],
            "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        }
        if size := config.get("sliding_window_size"):  # which does not count the token itself
            config["sliding_window"] = size + 1
        return super().complete(config | {key: config.get(key) or x for key, x in usual.items()})

    @classmethod
    def sliding_rope(cls, config: Config, full: Config) -> Config:
        share = {key: full[key] for key in full.keys() & ROTARY.keys()}
        return {"rope_theta": config.get("swa_rope_theta", 1e4)} | share

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        gguf.assume("expert_gating_func", GATING["sigmoid"], 0)
        config = super().from_gguf(gguf) | gguf.routing(normalized=True)
        ropes = config["rope_parameters"]
        ropes[SLIDING]["partial_rotary_factor"] = ropes[FULL]["partial_rotary_factor"]
        kv_heads = gguf.by_layer_type("attention.head_count_kv", config["layer_types"])
        return config | {
            "num_key_value_heads": kv_heads[FULL],
            "swa_num_key_value_heads": kv_heads[SLIDING],
            "v_head_dim": gguf.get("attention.value_length"),
            "attention_value_scale": gguf.get("attention.value_scale", float, 1.0),
            "mlp_layer_types": gguf.sparse_layers(),
        }
