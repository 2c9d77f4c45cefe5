"""Mistral: Llama with a sliding window, in all layers or in some."""

from dataclasses import replace
from typing import ClassVar, Literal

from outrider.layers.attention import AttentionShape
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.family import Config, Names
from outrider.models.llama import Llama
from outrider.validation import Positive


class Mistral(Llama, kw_only=True):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    gguf_architectures: ClassVar[Names] = ("llama", "mistral3")
    other_types: ClassVar[Names] = ("ministral",)
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    sliding_window: Positive | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def attention_shape(self, index: int) -> AttentionShape:
        is_full = self.layer_types is not None and self.layer_types[index] == "full_attention"
        window = None if is_full else self.sliding_window
        return replace(super().attention_shape(index), window=window)

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        return gguf.architecture != "llama" or gguf.count("attention.sliding_window") > 0

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        if gguf.architecture == "mistral3":
            config["rope_parameters"] |= gguf.rope(mscale_per_multiplier=1)
        return config | {"sliding_window": gguf.count("attention.sliding_window") or None}
