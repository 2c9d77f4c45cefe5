"""Qwen3: each query and key head is normed."""

from dataclasses import replace
from typing import ClassVar

from outrider.layers.attention import AttentionShape
from outrider.modeling.family import Names
from outrider.models.qwen2 import Qwen


class Qwen3(Qwen, kw_only=True):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    other_types: ClassVar[Names] = ("qwen3_vl", "qwen3_vl_text")
    gguf_architectures: ClassVar[Names] = ("qwen3", "qwen3vl")
    defaults = {"head_dim": 128}

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="each head")
