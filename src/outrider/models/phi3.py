"""Phi-3, 3.5 and 4: Mistral, stored with its projections fused."""

from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.family import Config
from outrider.models.mistral import Mistral


class Phi3(Mistral, kw_only=True):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    gguf_architectures = ("phi3",)
    gguf_names = Mistral.gguf_names | {"ffn_up": "mlp.gate_up_proj"}
    gguf_interleaves_rope = False
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": None,
        "sliding_window": None,
    }
    assumed = {"lm_head_bias": False}
    other_keys = "full_attn_mod interpolate_factor"

    def adapt(self, index: Index) -> Index:
        queries = self.num_attention_heads * self.head_size
        keys, inner = self.num_key_value_heads * self.head_size, self.intermediate_size
        index = index.split("qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
        return index.split("gate_up_proj", gate_proj=inner, up_proj=inner)

    @classmethod
    def complete(cls, config: Config) -> Config:
        if (rope := config["rope_parameters"]).get("rope_type") in ("su", "yarn"):  # older names
            config["rope_parameters"] = rope | {"rope_type": "longrope"}
        return super().complete(config)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        # transformers takes this key, or its default, over the one in rope_parameters.
        trained = gguf.count("rope.scaling.original_context_length") or gguf.get("context_length")
        return super().from_gguf(gguf) | {"original_max_position_embeddings": trained}
