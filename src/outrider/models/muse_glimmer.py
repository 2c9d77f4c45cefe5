"""Muse Glimmer: Gemma 2's block with gated attention, and no RoPE in the layers that see it all."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import PostNormBlock
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.family import Config
from outrider.models.gemma2 import BLOCK_NORMS, AboveZero, Gemma2
from outrider.models.local_global import FULL, SLIDING
from outrider.models.mistral import Mistral


class MuseGlimmer(Mistral, kw_only=True):
    model_type = "muse_glimmer_text"
    architecture = "MuseGlimmerForConditionalGeneration"
    other_types = ("muse_glimmer",)
    gguf_architectures = ("muse-glimmer",)
    gguf_names = Gemma2.gguf_names | {"attn_gate": "self_attn.gate_proj"}
    aliases = Gemma2.aliases
    defaults = {
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": 2048,
    }
    assumed = {"attention_bias": False}

    layer_rope_theta: list[float]  # it only says which layers have RoPE
    qk_scale_factor: AboveZero | None = 3.87  # None if the norms of queries and keys have weights
    post_norm_eps: AboveZero = 1e-8
    output_multiplier: AboveZero = 26**-0.5
    final_logit_softcapping: AboveZero | None = 20

    def __post_init__(self) -> None:
        if len(self.layer_rope_theta) < self.num_hidden_layers:
            raise ValueError("layer_rope_theta needs an entry for each layer")

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(
            super().attention_shape(index),
            rotates=bool(self.layer_rope_theta[index]),
            qk_norm="weightless" if self.qk_scale_factor else "each head",
            score_scale=(self.qk_scale_factor or 1) / self.head_size**0.5,
            gate="each channel",
        )

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        parts = self.mixer(scope, rope, index), self.feed_forward(scope, index)
        return PostNormBlock(self, scope, *parts, post_epsilon=self.post_norm_eps)

    def declare(self, scope: Scope) -> Decoder:
        model = super().declare(scope)
        model.after_lookup = model.scopes[0].norm(None, self.hidden_size, self.rms_norm_eps)
        model.logit_scale, model.logit_cap = self.output_multiplier, self.final_logit_softcapping
        return model

    def adapt_safetensors(self, index: Index) -> Index:
        return index.centered(*BLOCK_NORMS)

    @classmethod
    def complete(cls, config: Config) -> Config:
        theta = config["rope_parameters"].get("rope_theta", 1e4)
        slides = [each % 4 > 0 for each in reversed(range(config["num_hidden_layers"]))]
        return super().complete(config) | {
            "layer_types": config.get("layer_types") or [SLIDING if x else FULL for x in slides],
            "layer_rope_theta": config.get("layer_rope_theta") or [theta * x for x in slides],
        }

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config, kinds = super().from_gguf(gguf), gguf.layer_types(4)
        theta = config["rope_parameters"]["rope_theta"]
        return config | {
            "layer_types": kinds,
            "layer_rope_theta": [theta * (each == SLIDING) for each in kinds],
            "qk_scale_factor": None,
            "output_multiplier": gguf.get("logit_scale", float),
            "final_logit_softcapping": gguf.get("final_logit_softcapping", float, 30.0),
        }
