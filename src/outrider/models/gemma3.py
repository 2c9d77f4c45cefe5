"""Gemma 3: Gemma 2 with normed queries and keys in place of the cap on scores, and two RoPEs."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import PostNormBlock
from outrider.modeling.decoder import Decoder, Layer
from outrider.modeling.family import Config
from outrider.models.gemma2 import (
    BLOCK_NORMS,
    GEMMA_DEFAULTS,
    AboveZero,
    Gemma2,
    query_scalar,
    with_gemma_ends,
)
from outrider.models.local_global import FULL, SLIDING, LocalGlobal, periodic


class Gemma3(LocalGlobal, kw_only=True):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    other_types = ("gemma3",)
    gguf_architectures = ("gemma3",)
    gguf_names = Gemma2.gguf_names
    period = 6
    rope_defaults = {FULL: {"rope_theta": 1e6}, SLIDING: {"rope_theta": 1e4}}
    aliases = Gemma2.aliases
    defaults = GEMMA_DEFAULTS
    assumed = {"use_bidirectional_attention": False, "attn_logit_softcapping": None}
    other_keys = "rope_local_base_freq sliding_window_pattern"

    query_pre_attn_scalar: AboveZero = 256
    final_logit_softcapping: AboveZero | None = None

    def attention_shape(self, index: int) -> AttentionShape:
        scale = self.query_pre_attn_scalar**-0.5
        return replace(super().attention_shape(index), score_scale=scale, qk_norm="each head")

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        return PostNormBlock(
            self, scope, self.mixer(scope, rope, index), self.feed_forward(scope, index)
        )

    def declare(self, scope: Scope) -> Decoder:
        return with_gemma_ends(super().declare(scope), self.final_logit_softcapping)

    def adapt_safetensors(self, index: Index) -> Index:
        return index.centered(*BLOCK_NORMS, "q_norm", "k_norm", "model.norm")

    @classmethod
    def complete(cls, config: Config) -> Config:
        kinds = periodic(config, config.get("sliding_window_pattern", cls.period))
        return super().complete(config | {"layer_types": kinds})

    @classmethod
    def sliding_rope(cls, config: Config, full: Config) -> Config:
        return {"rope_theta": config.get("rope_local_base_freq", 1e4)}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        return config | {
            "query_pre_attn_scalar": query_scalar(config, 62),
            "final_logit_softcapping": gguf.get("final_logit_softcapping", float, 0.0) or None,
        }
