"""Qwen2 and 2.5: queries, keys and values have a bias."""

from dataclasses import replace
from typing import ClassVar

from outrider.layers.attention import AttentionShape
from outrider.modeling.family import Config, Names
from outrider.models.mistral import Mistral


class Qwen(Mistral, kw_only=True):
    """What the generations share. A window has to be switched on, and spares the first layers."""

    gguf_interleaves_rope = False
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "max_window_layers": 28,
    }
    other_keys = "use_sliding_window max_window_layers use_mrope"

    @classmethod
    def complete(cls, config: Config) -> Config:
        window = config["sliding_window"] if config.get("use_sliding_window") else None
        config = super().complete(config) | {"sliding_window": window}
        return config | {"layer_types": config.get("layer_types") or cls.usual_layers(config)}

    @classmethod
    def usual_layers(cls, config: Config) -> list[str] | None:
        layers = config["num_hidden_layers"]
        full = config["max_window_layers"] if config["sliding_window"] else layers
        return ["full_attention" if n < full else "sliding_attention" for n in range(layers)]


class Qwen2(Qwen, kw_only=True):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    other_types: ClassVar[Names] = ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    gguf_architectures: ClassVar[Names] = ("qwen2", "qwen2vl")
    int8_cache_caveat = (
        "Qwen2's keys have a bias, and a large one costs an int8 cache much of its precision"
    )

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qkv_bias=True, output_bias=False)
