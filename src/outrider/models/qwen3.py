"""Qwen3: each query and key head is normed."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.models.mistral import Mistral


class Qwen3(Mistral, kw_only=True):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    gguf_architectures = ("qwen3",)
    gguf_interleaves_rope = False

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="each head")
