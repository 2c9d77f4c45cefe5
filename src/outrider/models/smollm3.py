"""SmolLM3: some layers have no RoPE."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.models.mistral import Mistral


class SmolLM3(Mistral, kw_only=True):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    gguf_architectures = ("smollm3",)  # whose files leave the layers to the default: every fourth

    no_rope_layers: list[int]  # despite the name, 1 for a layer that has RoPE

    def __post_init__(self) -> None:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), rotates=bool(self.no_rope_layers[index]))
