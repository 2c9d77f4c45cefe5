"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and gated attention in the rest."""

import re
from dataclasses import replace
from typing import ClassVar, Literal

from outrider.layers.attention import AttentionShape
from outrider.layers.recurrent import GatedDeltaNet, RecurrentShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES
from outrider.loading.index import Index
from outrider.loading.views import Mapped
from outrider.modeling.block import Block, Mixer
from outrider.modeling.decoder import Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.modeling.mtp import DEEPSEEK_NAMES, Mtp, MtpNames
from outrider.models.llama import FUNCTIONS, Llama
from outrider.validation import Positive

MTP_NAMES = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


class Qwen3_5(Llama, kw_only=True):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    other_types = ("qwen3_5",)
    gguf_architectures = ("qwen35",)
    gguf_names = (
        Llama.gguf_names
        | DRAFT_NAMES
        | {
            "post_attention_norm": "post_attention_layernorm",
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_beta_alpha": "linear_attn.in_proj_b_a",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_a": "linear_attn.decay_rate.weight",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        }
    )
    # These store their weight less one.
    centered_norms: ClassVar[tuple[str, ...]] = (
        *("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "model.norm"),
        *("pre_fc_norm_embedding", "pre_fc_norm_hidden", "mtp.norm"),
    )
    attends: ClassVar[str] = "full_attention"  # its name for the other layers
    defaults = {
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25},
        "num_key_value_heads": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    assumed = {"mtp_use_dedicated_embeddings": False, "use_sliding_window": False}
    other_keys = "full_attention_interval mtp_num_hidden_layers mamba_ssm_dtype mlp_only_layers"

    hidden_act: Literal["silu", "swish"]
    layer_types: list[Literal["linear_attention", "full_attention", "indexed_attention"]]
    linear_num_key_heads: Positive
    linear_num_value_heads: Positive
    linear_key_head_dim: Positive
    linear_value_head_dim: Positive
    linear_conv_kernel_dim: Positive
    linear_heads_tiled: bool = False  # as in GGUF files; see RecurrentShape
    output_gate_type: Literal["silu", "swish", "sigmoid"] | None = None
    attn_output_gate: Literal[True] = True

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="each head", gate="each channel")

    def mixer(self, layer: Scope, rope: Rope, index: int) -> Mixer:
        if self.layer_types[index : index + 1] != ["linear_attention"]:
            return super().mixer(layer, rope, index)
        shape = RecurrentShape(
            self.hidden_size,
            self.linear_num_value_heads,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
            self.rms_norm_eps,
            self.linear_heads_tiled,
        )
        gate = FUNCTIONS.get(self.output_gate_type or "silu", "sigmoid")
        return GatedDeltaNet(layer / "linear_attn", shape, gate)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        def make_layer(rope: Rope, scope: Scope) -> Block:
            return Block(self, rope, scope / "layers.0", self.num_hidden_layers)

        return Mtp(target, "mtp.", self.rope(), make_layer, MTP_NAMES)

    def adapt(self, index: Index) -> Index:
        heads, size = self.linear_num_value_heads, self.head_size
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = heads * self.linear_value_head_dim
        return (
            index.split("in_proj_qkv_z", in_proj_qkv=2 * keys + values, in_proj_z=values)
            .split("in_proj_b_a", in_proj_b=heads, in_proj_a=heads)
            .split("in_proj_qkv", q_proj=keys, k_proj=keys, v_proj=values)
            .split("linear_attn.conv1d", q_conv1d=keys, k_conv1d=keys, v_conv1d=values)
            .split("self_attn.q_proj", self.num_attention_heads, q_proj=size, gate_proj=size)
        )

    def adapt_safetensors(self, index: Index) -> Index:
        index = index.replaced({r"\.A_log$": ".decay_rate.weight", r"^model\.mtp\.": "mtp."})
        return index.centered(*self.centered_norms).changed("decay_rate", Mapped("exp"))

    @classmethod
    def complete(cls, config: Config) -> Config:
        every, layers = config["full_attention_interval"], range(config["num_hidden_layers"])
        usual = ["linear_attention" if (n + 1) % every else "full_attention" for n in layers]
        kinds = [
            x.replace("full_attention", cls.attends) for x in config.get("layer_types") or usual
        ]
        return super().complete(config) | {"layer_types": kinds}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config, heads = super().from_gguf(gguf), gguf.get("ssm.time_step_rank")
        layers, every = config["num_hidden_layers"], gguf.get("full_attention_interval", default=4)
        usual = [(index + 1) % every > 0 for index in range(layers)]
        recurs = gguf.get("attention.recurrent_layers", list[bool], usual)[:layers]
        return config | {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
            "linear_num_key_heads": gguf.get("ssm.group_count"),
            "linear_num_value_heads": heads,
            "linear_key_head_dim": gguf.get("ssm.state_size"),
            "linear_value_head_dim": gguf.get("ssm.inner_size") // heads,
            "linear_conv_kernel_dim": gguf.get("ssm.conv_kernel"),
            "linear_heads_tiled": True,
        }

    def adapt_gguf(self, index: Index) -> Index:
        kinds = [*self.layer_types, "full_attention"]  # with the draft layer
        attending = "|".join(str(n) for n, kind in enumerate(kinds) if kind != "linear_attention")
        fused = re.compile(rf"(\.(?:{attending}))\.linear_attn\.in_proj_qkv\.")
        index = self.unfused(index.renamed(lambda name: fused.sub(r"\1.self_attn.qkv_proj.", name)))
        draft = rf"^model\.layers\.{self.num_hidden_layers}\."
        around = {rf"{draft}{old}\.": f"mtp.{new}." for old, new in zip(DEEPSEEK_NAMES, MTP_NAMES)}
        copies = {rf"{draft}(?=embed_tokens|shared_head|hyper_connection_mixer)": "mtp."}
        index = index.replaced(around | copies | {draft: "mtp.layers.0."})
        return index.changed("decay_rate", Mapped("neg"))
