"""Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention, an MLP and experts."""

from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.attention import Attention, AttentionShape
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.mlp import MLP
from outrider.layers.recurrent import Mamba2, RecurrentShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names, shared_expert_names
from outrider.loading.index import Index
from outrider.loading.views import Mapped
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config, Family
from outrider.modeling.mtp import Mtp, MtpNames
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, Routing
from outrider.validation import Positive

Kind = Literal["linear_attention", "full_attention", "mlp", "moe"]
OTHER_NAMES = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
OTHER_NAMES |= {"mamba": "linear_attention", "attention": "full_attention"}
RELU2 = Activation("relu2", gated=False)
MTP_NAMES = MtpNames(
    "layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm"
)
# The kind of a GGUF file's layer, by a tensor that it has
GGUF_KINDS = {
    "ssm_in": "linear_attention",
    "attn_output": "full_attention",
    "ffn_gate_inp": "moe",
    "ffn_down": "mlp",
}


class NemotronH(Family, kw_only=True):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    gguf_architectures = ("nemotron_h", "nemotron_h_moe")
    gguf_names = (
        DRAFT_NAMES
        | expert_names("mixer", *PROJECTIONS)
        | shared_expert_names("mixer.shared_experts")
        | {
            "attn_norm": "norm",
            "post_attention_norm": "second_norm",  # the draft layer's two are one block there
            "attn_qkv": "mixer.qkv_proj",
            "attn_q": "mixer.q_proj",
            "attn_k": "mixer.k_proj",
            "attn_v": "mixer.v_proj",
            "attn_output": "mixer.o_proj",
            "ffn_up": "mixer.up_proj",
            "ffn_down": "mixer.down_proj",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
            "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
            "ssm_in": "mixer.in_proj",
            "ssm_conv1d": "mixer.conv1d",
            "ssm_a": "mixer.decay_rate.weight",
            "ssm_d": "mixer.D",
            "ssm_dt.bias": "mixer.dt_bias",
            "ssm_norm": "mixer.norm",
            "ssm_out": "mixer.out_proj",
        }
    )
    aliases = {
        "layer_norm_epsilon": "rms_norm_eps",
        "layer_types": "layers_block_type",
        "attention_head_dim": "head_dim",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    defaults = {
        "num_hidden_layers": None,  # the layers' kinds tell
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "mamba_hidden_act": "silu",
        "use_bias": False,
        "use_conv_bias": True,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "moe_latent_size": None,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    assumed = {"attention_bias": False, "mamba_proj_bias": False, "n_shared_experts": 1}
    other_keys = """hybrid_override_pattern mtp_hybrid_override_pattern time_step_limit chunk_size
        time_step_min time_step_max time_step_floor time_step_rank expand norm_eps use_mamba_kernels
        rescale_prenorm_residual residual_in_fp32 mamba_ssm_cache_dtype moe_shared_expert_overlap"""

    layers_block_type: list[Kind]
    mtp_layers_block_type: list[Kind]

    mamba_num_heads: Positive
    mamba_head_dim: Positive
    ssm_state_size: Positive
    n_groups: Positive
    conv_kernel: Positive
    mamba_hidden_act: Literal["silu"]
    use_bias: bool
    use_conv_bias: bool

    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    sliding_window: None = None

    mlp_hidden_act: Literal["relu2"]
    mlp_bias: bool
    intermediate_size: Positive
    n_routed_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    moe_shared_expert_intermediate_size: Positive
    moe_latent_size: Positive | None
    n_group: Positive
    topk_group: Positive
    norm_topk_prob: bool
    routed_scaling_factor: float

    def declare(self, scope: Scope) -> Decoder:
        rope, kinds = Rope.none(self.max_position_embeddings), self.layers_block_type
        return Decoder(self, scope, [rope], lambda own, index: self.layer(own, rope, kinds[index]))

    def layer(self, scope: Scope, rope: Rope, kind: Kind) -> Layer:
        norm, inner = scope.norm("norm", self.hidden_size, self.rms_norm_eps), scope / "mixer"
        if kind in ("mlp", "moe"):
            sizes = (self.hidden_size, self.intermediate_size)
            block = (
                self.experts(inner) if kind == "moe" else MLP(inner, *sizes, self.mlp_bias, RELU2)
            )
            return lambda ops, x, batch, carried: block(ops, x, norm, x, batch)
        mixer = self.attention(inner, rope) if kind == "full_attention" else self.mamba(inner)
        return lambda ops, x, batch, carried: mixer(ops, x, norm, x, batch, carried)

    def attention(self, scope: Scope, rope: Rope) -> Attention:
        sizes = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        shape = AttentionShape(self.hidden_size, *sizes, rotates=False)
        return Attention(scope, rope, shape, self.hidden_size)

    def mamba(self, scope: Scope) -> Mamba2:
        sizes = (self.mamba_num_heads, self.n_groups, self.ssm_state_size, self.mamba_head_dim)
        shape = RecurrentShape(self.hidden_size, *sizes, self.conv_kernel, self.rms_norm_eps)
        return Mamba2(scope, shape, self.use_bias, self.use_conv_bias)

    def experts(self, scope: Scope) -> MixtureOfExperts:
        shape = ExpertShape(
            self.hidden_size,
            self.moe_intermediate_size,
            self.n_routed_experts,
            RELU2,
            shared=self.moe_shared_expert_intermediate_size,
            latent=self.moe_latent_size,
        )
        rule = (self.norm_topk_prob, self.routed_scaling_factor, self.n_group, self.topk_group)
        routing = Routing(self.num_experts_per_tok, "sigmoid", *rule)
        bias = scope.table("gate.e_score_correction_bias", shape.count)
        return MixtureOfExperts(scope, shape, routing, bias)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        if self.mtp_layers_block_type != ["full_attention", "moe"]:
            raise ValueError(f"an MTP head of {self.mtp_layers_block_type} is not supported")
        rope = Rope.none(self.max_position_embeddings)
        return Mtp(target, "mtp.", rope, lambda rope, own: DraftLayer(self, rope, own), MTP_NAMES)

    @classmethod
    def complete(cls, config: Config) -> Config:
        low, high = config.get("time_step_limit") or (0, None)
        if low > 0 or (isinstance(high, int | float) and high < 1e30):
            raise ValueError(f"config.json: a time_step_limit of {[low, high]} is not supported")
        kinds = config.get("layers_block_type") or config["hybrid_override_pattern"]
        drafting = config.get("mtp_layers_block_type") or config.get("mtp_hybrid_override_pattern")
        return config | {
            "num_hidden_layers": len(kinds),
            "num_key_value_heads": config["num_key_value_heads"] or config["num_attention_heads"],
            "layers_block_type": [OTHER_NAMES.get(each, each) for each in kinds],
            "mtp_layers_block_type": [OTHER_NAMES.get(each, each) for each in drafting or "*E"],
        }

    def adapt(self, index: Index) -> Index:
        keys, values = (
            self.n_groups * self.ssm_state_size,
            self.mamba_num_heads * self.mamba_head_dim,
        )
        parts = {"z_proj": values, "v_proj": values, "k_proj": keys, "q_proj": keys}
        index = index.split("in_proj", 1, **parts, dt_proj=self.mamba_num_heads)
        return index.split("conv1d", v_conv1d=values, k_conv1d=keys, q_conv1d=keys)

    def adapt_safetensors(self, index: Index) -> Index:
        index = index.replaced({r"^backbone\.": "model."}).replaced(
            {
                r"\.embeddings?\.": ".embed_tokens.",
                r"\.norm_f\.": ".norm.",
                r"\.A_log$": ".decay_rate.weight",
            }
        )
        return index.changed("decay_rate", Mapped("exp"))

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config, heads = gguf.common(), gguf.get("ssm.time_step_rank")
        kinds = [
            next(
                (kind for x, kind in GGUF_KINDS.items() if gguf.shape(f"blk.{n}.{x}.weight")), "mlp"
            )
            for n in range(config["num_hidden_layers"])
        ]
        gguf.count("rope.dimension_count")  # it has no RoPE all the same
        config |= gguf.routing()
        return config | {
            "layers_block_type": kinds,
            "n_shared_experts": None,
            "head_dim": gguf.get("attention.key_length"),
            "mamba_num_heads": heads,
            "mamba_head_dim": gguf.get("ssm.inner_size") // heads,
            "ssm_state_size": gguf.get("ssm.state_size"),
            "n_groups": gguf.get("ssm.group_count"),
            "conv_kernel": gguf.get("ssm.conv_kernel"),
            "use_conv_bias": gguf.has_tensor(".ssm_conv1d.bias"),
            "mlp_bias": gguf.has_tensor(".ffn_down.bias"),
            "moe_shared_expert_intermediate_size": gguf.count("expert_shared_feed_forward_length")
            or 1,
            "moe_latent_size": gguf.count("moe_latent_size") or None,
        }

    def adapt_gguf(self, index: Index) -> Index:
        queries, keys = (
            x * self.head_dim for x in (self.num_attention_heads, self.num_key_value_heads)
        )
        index = index.split("qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
        draft = rf"^model\.layers\.{self.num_hidden_layers}\."
        index = index.replaced(
            {
                rf"{draft}second_norm": "mtp.layers.1.norm",
                rf"{draft}shared_head\.norm": "mtp.layers.1.final_layernorm",
                rf"{draft}(?=[eh]?norm|eh_proj|mixer\.[qkvo]+_proj)": "mtp.layers.0.",
                rf"{draft}(?=mixer|ffn_)": "mtp.layers.1.",
                draft: "mtp.",
            }
        )
        return index.changed("decay_rate", Mapped("neg"))


class DraftLayer:
    def __init__(self, config: NemotronH, rope: Rope, scope: Scope) -> None:
        self._norm = scope.norm("layers.0.norm", config.hidden_size, config.rms_norm_eps)
        self._attention = config.attention(scope / "layers.0.mixer", rope)
        self._experts = config.layer(scope / "layers.1", rope, "moe")

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        x = self._attention(ops, x, self._norm, x, batch, carried)
        return self._experts(ops, x, batch, carried)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        self._attention.store(ops, x, self._norm, batch)
