"""Kimi-Linear and Kimi-K3: KDA, and latent attention with no RoPE.

K3 adds gates, experts that work in a narrower width, and attention over depth: each part of a layer
reads a weighted mean of the residuals that earlier blocks of layers ended with.
"""

import math
from dataclasses import replace
from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.expert_mlps import NUMBERED, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.latent_attention import LatentShape
from outrider.layers.recurrent import KimiDeltaAttention, RecurrentShape
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.layers.weights import Constant
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import GgufNames, expert_names
from outrider.loading.index import Index
from outrider.loading.views import Mapped, SomeRows
from outrider.modeling.block import Block, Mixer
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.family import Config
from outrider.models.deepseek_v3 import DeepseekV3
from outrider.models.gemma2 import AboveZero
from outrider.ops.interface import Ops
from outrider.ops.types import SWIGLU, Activation, Curve, Routing
from outrider.validation import Positive

KDA_NAMES: GgufNames = {
    **{f"ssm_conv1d_{each}": f"self_attn.{each}_conv1d" for each in "qkv"},
    **{f"ssm_{each}": f"self_attn.{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b", "g")},
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("k", "v", "qkv")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.decay_rate.weight",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}
KDA_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
    "use_full_rank_gate": "use_full_rank_gate",
}
SHARED = dict(zip(("gate", "up", "down"), NUMBERED))


def kda_settings(config: Config) -> Config:
    given = config.get("linear_attn_config") or {}
    return {new: given[old] for old, new in KDA_KEYS.items() if old in given}


def unfused_kda(index: Index, width: int) -> Index:
    return index.split("qkv_proj", q_proj=width, k_proj=width, v_proj=width)


class KimiLinear(DeepseekV3, kw_only=True):
    model_type = "kimi_linear"
    architecture = "KimiLinearForCausalLM"
    other_types = ("kimi_k3",)
    gguf_architectures = ("kimi-linear", "kimi-k3")
    gguf_names = (
        DeepseekV3.gguf_names
        | KDA_NAMES
        | expert_names("mlp", *NUMBERED)
        | {
            "attn_gate": "self_attn.g_proj",
            "ffn_routed_down": "mlp.routed_expert_down_proj",
            "ffn_routed_up": "mlp.routed_expert_up_proj",
            "ffn_routed_norm": "mlp.routed_expert_norm",
            "attn_res_score": "self_attention_res_proj",
            "ffn_res_score": "mlp_res_proj",
            "output_res_score.weight": "model.output_attn_res_proj.weight",
        }
    )
    aliases = {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }
    defaults = {
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "rope_parameters": None,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "num_nextn_predict_layers": 0,
    }
    assumed = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
    other_keys = "linear_attn_config use_grouped_topk"

    rope_parameters: RopeSettings | None  # type: ignore[assignment]
    hidden_act: Literal["silu", "situ"]  # type: ignore[assignment]
    activation_situ_beta: AboveZero = 1
    activation_situ_linear_beta: AboveZero | None = None
    layer_types: list[Literal["linear_attention", "full_attention"]]
    linear_num_heads: Positive = 32
    linear_head_dim: Positive = 128
    linear_conv_kernel_dim: Positive = 4
    linear_lower_bound: float | None = None
    use_full_rank_gate: bool = False
    mla_use_output_gate: bool = False
    routed_expert_hidden_size: Positive | None = None
    latent_moe_use_norm: bool = False
    attn_res_block_size: Positive | None = None
    attn_res_fused: bool = (
        False  # as in GGUF files: the projections have the norms' weights in them
    )

    @property
    def activation(self) -> Activation:
        if self.hidden_act == "silu":
            return SWIGLU
        cap = self.activation_situ_linear_beta
        up = Curve("soft_cap", cap) if cap else Curve()
        return Activation("situ", limit=self.activation_situ_beta, up=up)

    def rope(self) -> Rope:
        return Rope.none(self.max_position_embeddings)

    def latent_shape(self) -> LatentShape:
        return replace(super().latent_shape(), rotates=False, gated=self.mla_use_output_gate)

    def mixer(self, layer: Scope, rope: Rope, index: int) -> Mixer:
        if self.layer_types[index] == "full_attention":
            return super().mixer(layer, rope, index)
        heads, size, taps = self.linear_num_heads, self.linear_head_dim, self.linear_conv_kernel_dim
        shape = RecurrentShape(self.hidden_size, heads, heads, size, size, taps, self.rms_norm_eps)
        return KimiDeltaAttention(
            layer / "self_attn", shape, self.linear_lower_bound, self.use_full_rank_gate
        )

    def experts(self, scope: Scope, shape: ExpertShape, chosen: int) -> MixtureOfExperts:
        epsilon = self.rms_norm_eps if self.latent_moe_use_norm else None
        shape = replace(
            shape, names=NUMBERED, latent=self.routed_expert_hidden_size, latent_epsilon=epsilon
        )
        return super().experts(scope, shape, chosen)

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        if size := self.attn_res_block_size:
            return DepthBlock(self, rope, scope, index, size)
        return super().block(scope, rope, index)

    def declare_mtp(self, target: Decoder) -> None:  # type: ignore[override]
        return None

    def adapt(self, index: Index) -> Index:
        return index.replaced({"block_sparse_moe": "mlp"}).replaced(
            {rf"(?<=shared_experts\.){old}_proj": new for old, new in SHARED.items()}
            | {
                "routed_expert_down_proj": "fc1_latent_proj",
                "routed_expert_up_proj": "fc2_latent_proj",
                "routed_expert_norm": "latent_norm",
            }
        )

    def adapt_safetensors(self, index: Index) -> Index:
        """K3's A_log is padded."""
        sizes = (math.prod(x.shape) for name, x in index.tensors.items() if name.endswith("A_log"))
        own = SomeRows(0, max((self.linear_num_heads, *sizes)))
        index = index.replaced({r"\.A_log$": ".decay_rate.weight"})
        return index.changed("decay_rate", own).changed("decay_rate", Mapped("exp"))

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers = range(config["num_hidden_layers"])
        usual = [index + 1 for index in layers[4::4]]
        full = (config.get("linear_attn_config") or {}).get("full_attn_layers", usual)  # from one
        kinds = ["full_attention" if index + 1 in full else "linear_attention" for index in layers]
        return config | kda_settings(config) | {"layer_types": config.get("layer_types") or kinds}

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        return True

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config, is_k3 = super().from_gguf(gguf), gguf.architecture == "kimi-k3"
        attends = gguf.per_layer("attention.head_count_kv")
        return config | {
            "norm_topk_prob": gguf.get("expert_weights_norm", bool, not is_k3),
            "hidden_act": "situ" if is_k3 else "silu",
            "activation_situ_beta": gguf.get("activation.situ_beta", float, 1.0),
            "activation_situ_linear_beta": gguf.get("activation.situ_linear_beta", float, 0)
            or None,
            "layer_types": ["full_attention" if x else "linear_attention" for x in attends],
            "linear_num_heads": config["num_attention_heads"],
            "linear_head_dim": gguf.get("kda.head_dim"),
            "linear_conv_kernel_dim": gguf.get("ssm.conv_kernel"),
            "linear_lower_bound": gguf.get("kda.gate_lower_bound", float, None),
            "use_full_rank_gate": gguf.has_tensor(".ssm_g."),
            "mla_use_output_gate": gguf.has_tensor(".attn_gate."),
            "routed_expert_hidden_size": gguf.count("expert_latent_length") or None,
            "latent_moe_use_norm": gguf.has_tensor(".ffn_routed_norm."),
            "attn_res_block_size": gguf.count("attn_res.block_size") or None,
            "attn_res_fused": True,
        }

    def adapt_gguf(self, index: Index) -> Index:
        index = unfused_kda(index, self.linear_num_heads * self.linear_head_dim)
        return index.changed("decay_rate", Mapped("neg"))


class DepthAttention:
    """A mean of some residuals, weighted by the softmax of a score for each."""

    def __init__(self, config: KimiLinear, scope: Scope, name: str, count: int) -> None:
        width, norm = config.hidden_size, None if config.attn_res_fused else f"{name}_norm"
        self._norm = scope.norm(norm, width, config.rms_norm_eps)
        self._score = scope.add(scope.matrix(width, {f"{name}_proj": 1}, "exact"))
        # It routes to them all, and this bias keeps them in order.
        self._in_order = scope.add(Constant([-2.0 * each for each in range(count)]))

    def __call__(self, ops: Ops, residuals: list[Tensor], batch: Batch) -> Tensor:
        if (count := len(residuals)) == 1:
            return residuals[0]
        scores = ops.join(*((self._score(ops, x, self._norm), None) for x in residuals))
        _, weights = ops.route(
            scores, Routing(count, "softmax", False), batch, self._in_order.values
        )
        return ops.combine(ops.join(*((x, None) for x in residuals)), count, weights)


class DepthBlock(Block):
    """The first of each `size` layers sets its input aside, and starts a new residual."""

    def __init__(self, config: KimiLinear, rope: Rope, scope: Scope, index: int, size: int) -> None:
        super().__init__(config, rope, scope, index)
        self._kept = [f"residual before layer {each}" for each in range(0, index + 1, size)]
        self._keeps, count = index % size == 0, len(self._kept) + 1
        scope.carried |= dict.fromkeys(self._kept, config.hidden_size)
        if self._keeps:
            scope.carried[self._kept[-1]] = 0
        self._to_mixer = DepthAttention(config, scope, "self_attention_res", count - self._keeps)
        self._to_feed_forward = DepthAttention(config, scope, "mlp_res", count)
        self._to_output = None
        if index == config.num_hidden_layers - 1:
            ending = replace(scope, prefix="model.")
            self._to_output = DepthAttention(config, ending, "output_attn_res", count)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        if self._keeps:
            carried[self._kept[-1]] = x
        kept = [carried[name] for name in self._kept]
        blend = self._to_mixer(ops, kept if self._keeps else [*kept, x], batch)
        x = self._mixer(
            ops, blend, self._attention_norm, None if self._keeps else x, batch, carried
        )
        blend = self._to_feed_forward(ops, [*kept, x], batch)
        x = self._feed_forward(ops, blend, self._feed_forward_norm, x, batch)
        return self._to_output(ops, [*kept, x], batch) if self._to_output else x
