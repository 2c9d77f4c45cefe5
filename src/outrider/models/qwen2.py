"""Qwen2 and 2.5: queries, keys and values have a bias."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.models.mistral import Mistral


class Qwen2(Mistral, kw_only=True):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    gguf_architectures = ("qwen2",)
    gguf_interleaves_rope = False
    int8_cache_caveat = (
        "Qwen2's keys have a bias, and a large one costs an int8 cache much of its precision"
    )

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qkv_bias=True, output_bias=False)
