"""The sizes and rates of a training run, scaled to the device and to the text at hand."""

from dataclasses import dataclass
from typing import Any

from outrider.runner.source import ModelSource
from outrider.training.student import ROPE_THETA


@dataclass(frozen=True)
class Recipe:
    draft_vocab_size: int
    steps: int  # of a chain, unrolled
    rows_per_update: int
    learning_rate: float
    warm_up_updates: int

    @classmethod
    def scaled_to(cls, response_tokens: int, width: int) -> "Recipe":
        """With little text, many small and bold updates do best, and rare tokens are not worth
        their rows in the output head."""
        # Adam moves every weight by the rate, so a wider layer needs a lower one.
        rate = min(3e-3, 0.2 / width)
        if response_tokens < 5_000_000:
            return cls(8192, 3, 400, rate, 20)
        return cls(32_000, 5, 4096, rate, 200)


def layer_config(source: ModelSource) -> dict[str, Any]:
    """A Llama layer of the target's width. Every attention head has its own keys and values,
    because the new token's embedding has to pass through them."""
    target, head_size = source.config, 64
    widest = 4 * target["hidden_size"]
    heads = max(1, target["hidden_size"] // head_size)
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target["hidden_size"],
        "intermediate_size": min(target.get("intermediate_size", widest), widest),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": target["rms_norm_eps"],
        "vocab_size": target["vocab_size"],
        "max_position_embeddings": target["max_position_embeddings"],
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
    }
