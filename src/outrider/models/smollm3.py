"""SmolLM3: some layers have no RoPE."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.family import Config
from outrider.models.mistral import Mistral


class SmolLM3(Mistral, kw_only=True):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    gguf_architectures = ("smollm3",)
    defaults = {
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_theta": 2e6},
        "num_key_value_heads": 4,
        "sliding_window": None,
        "no_rope_layer_interval": 4,
    }
    other_keys = "no_rope_layer_interval use_sliding_window max_window_layers"

    no_rope_layers: list[int]  # despite the name, 1 for a layer that has RoPE

    def __post_init__(self) -> None:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), rotates=bool(self.no_rope_layers[index]))

    @classmethod
    def complete(cls, config: Config) -> Config:
        every, layers = config["no_rope_layer_interval"], range(config["num_hidden_layers"])
        rotates = config.get("no_rope_layers") or [int((n + 1) % every > 0) for n in layers]
        slides = config.get("use_sliding_window") and config["sliding_window"]
        kinds = ["sliding_attention" if slides and not x else "full_attention" for x in rotates]
        kinds = config.get("layer_types") or kinds
        return super().complete(config) | {"no_rope_layers": rotates, "layer_types": kinds}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | {"no_rope_layers": gguf.rotating_layers()}
