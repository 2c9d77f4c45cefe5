"""Gemma 2: norms on both sides of each part, soft caps, and a window in every other layer."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from outrider.layers.attention import AttentionShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import GGUF_POST_NORMS, PostNormBlock
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.family import Config
from outrider.models.local_global import periodic
from outrider.models.mistral import Mistral

AboveZero = Annotated[float, Meta(gt=0)]
BLOCK_NORMS = (
    *("input_layernorm", "post_attention_layernorm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
GEMMA_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


def with_gemma_ends(model: Decoder, logit_cap: float | None) -> Decoder:
    gain = model.width**0.5
    model.after_lookup, model.logit_cap = lambda ops, x: ops.scale(x, gain), logit_cap
    return model


def query_scalar(config: Config, layers_of_27b: int) -> float:
    """GGUF files do not have it. Only the 27B models' differs from the size of a head."""
    if config["num_hidden_layers"] == layers_of_27b:
        return config["hidden_size"] / config["num_attention_heads"]
    return config["head_dim"]


class Gemma2(Mistral, kw_only=True):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    gguf_architectures = ("gemma2",)
    gguf_names = Mistral.gguf_names | GGUF_POST_NORMS
    gguf_interleaves_rope = False
    aliases = {"hidden_activation": "hidden_act"}
    defaults = GEMMA_DEFAULTS | {"max_position_embeddings": 8192}
    assumed = {"use_bidirectional_attention": False}
    other_keys = "sliding_window_size"

    query_pre_attn_scalar: AboveZero = 256
    attn_logit_softcapping: AboveZero | None = 50
    final_logit_softcapping: AboveZero | None = 30

    def attention_shape(self, index: int) -> AttentionShape:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping
        return replace(super().attention_shape(index), score_scale=scale, soft_cap=cap)

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        return PostNormBlock(
            self, scope, self.mixer(scope, rope, index), self.feed_forward(scope, index)
        )

    def declare(self, scope: Scope) -> Decoder:
        return with_gemma_ends(super().declare(scope), self.final_logit_softcapping)

    def adapt_safetensors(self, index: Index) -> Index:
        return index.centered(*BLOCK_NORMS, "model.norm")

    @classmethod
    def complete(cls, config: Config) -> Config:
        return super().complete(config) | {"layer_types": periodic(config, 2)}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        window = config["sliding_window"]  # the first files leave it out
        return config | {
            "sliding_window": window or 4096,
            "layer_types": gguf.layer_types(2) if window else None,
            "query_pre_attn_scalar": query_scalar(config, 46),
            "attn_logit_softcapping": gguf.get("attn_logit_softcapping", float, 50.0),
            "final_logit_softcapping": gguf.get("final_logit_softcapping", float, 30.0),
        }
