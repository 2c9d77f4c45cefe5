"""Ministral 3 and Devstral 2: Mistral, whose RoPE settings may make queries grow with position."""

from outrider.models.mistral import Mistral


class Ministral3(Mistral, kw_only=True):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    defaults = {
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e6},
        "head_dim": 128,
        "sliding_window": None,
    }
