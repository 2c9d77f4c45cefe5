"""A GGUF file's settings. Each family reads from them the config.json that they stand for."""

import re
from collections.abc import Callable
from typing import Any

from outrider.loading.index import StoredTensor
from outrider.validation import Count, Positive, checked

Config = dict[str, Any]

SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
REQUIRED: Any = object()


class GgufMetadata:
    """`read_floats` gives the values of a small tensor."""

    def __init__(
        self,
        metadata: dict[str, Any],
        tensors: dict[str, StoredTensor],
        read_floats: Callable[[StoredTensor], list[float]],
    ) -> None:
        self._metadata, self._tensors, self._read_floats = metadata, tensors, read_floats
        self.architecture = str(metadata.get("general.architecture"))

    def get(self, key: str, kind: Any = Positive, default: Any = REQUIRED) -> Any:
        name = f"{self.architecture}.{key}"
        if name in self._metadata:
            value = self._metadata[name]
            # A number may be given once for each layer.
            is_repeated = kind is Positive and isinstance(value, list) and value[1:] == value[:-1]
            return checked(name, value[0] if is_repeated and value else value, kind)
        if default is REQUIRED:
            raise ValueError(f"its metadata lacks {name}")
        return default

    def count(self, key: str) -> int:
        return self.get(key, Count, 0)

    def per_layer(self, key: str) -> list[int]:
        """A hybrid gives 0 for the layers that lack what the key counts."""
        value = self.get(key, Count | list[Count], 0)
        return value if isinstance(value, list) else [value] * self.get("block_count")

    def largest(self, key: str) -> int:
        """Of a size that is the same in all the layers that have it."""
        if len(sizes := set(self.per_layer(key)) - {0}) > 1:
            raise ValueError(f"its layers differ in {key}, which is not supported")
        return max(sizes, default=0)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def has_tensor(self, part_of_name: str) -> bool:
        return any(part_of_name in key for key in self._tensors)

    @property
    def expert_width(self) -> int:
        downs = (t for key, t in self._tensors.items() if re.search(r"ffn_down(_exps|\.0)\.", key))
        return next((each.shape[-1] for each in downs), 1)

    def experts(self) -> Config:
        """The keys of a family whose every feed-forward block is a plain mixture."""
        return {
            "num_local_experts": self.get("expert_count"),
            "num_experts_per_tok": self.get("expert_used_count"),
            "intermediate_size": self.expert_width,
        }

    def common(self) -> Config:
        """The keys that every architecture has."""
        if "token_embd.weight" not in self._tensors:
            raise ValueError("it has no token_embd.weight, so it is not a whole model")
        if any(key.startswith("prism.hadamard.") for key in self._metadata):
            raise ValueError("its weights are rotated (prism.hadamard), which is not supported")
        heads = self.largest("attention.head_count") or self.get("attention.head_count")
        draft_layers = self.count("nextn_predict_layers")
        return {
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": self.get("embedding_length"),
            "intermediate_size": self.largest("feed_forward_length") or 1,
            "num_hidden_layers": self.get("block_count") - draft_layers,
            "num_nextn_predict_layers": draft_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": self.largest("attention.head_count_kv") or heads,
            "max_position_embeddings": self.get("context_length"),
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "rope_parameters": self.rope(),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }

    def rope(self, mscale_per_multiplier: int = 10) -> Config:
        context, kind = self.get("context_length"), self.get("rope.scaling.type", str, "linear")
        factor = self.get("rope.scaling.factor", float, self.get("rope.scale_linear", float, 0.0))
        factor = 1.0 if kind == "none" else factor or 1.0
        trained = self.count("rope.scaling.original_context_length") or context
        rope = {"rope_theta": self.get("rope.freq_base", float, 10_000.0), "rope_type": "default"}
        if beta := self.get("attention.temperature_scale", float, 0.0):
            trained = self.get("attention.temperature_length", default=trained)
            rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained}
        stretched = {"factor": factor, "original_max_position_embeddings": trained}
        if kind == "yarn":
            return rope | stretched | {"rope_type": "yarn"} | self._yarn(mscale_per_multiplier)
        # Llama 3's scaling arrives as a divisor for each frequency, which is how longrope works.
        short, long = (
            self._tensors.get(
                f"rope_factors_{which}.weight", self._tensors.get("rope_freqs.weight")
            )
            for which in ("short", "long")
        )
        if short and long:
            return rope | {
                "rope_type": "longrope",
                "short_factor": [factor * each for each in self._read_floats(short)],
                "long_factor": [factor * each for each in self._read_floats(long)],
                "attention_factor": self.get("rope.scaling.attn_factor", float, 1.0),
                "factor": context / trained,
                "original_max_position_embeddings": trained,
            }
        if kind not in ("none", "linear"):
            raise ValueError(f"the RoPE scaling {kind!r} is not supported")
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}

    def _yarn(self, mscale_per_multiplier: int) -> Config:
        multiplier = self.get("rope.scaling.yarn_log_multiplier", float, 0.0)
        magnitude = mscale_per_multiplier * multiplier
        settings = {
            "beta_fast": self.get("rope.scaling.yarn_beta_fast", float, 0.0),
            "beta_slow": self.get("rope.scaling.yarn_beta_slow", float, 0.0),
            "attention_factor": self.get("rope.scaling.yarn_attn_factor", float, 0.0),
            "mscale": magnitude,
            "mscale_all_dim": magnitude,
        }
        given = {name: value for name, value in settings.items() if value}
        return given | {"truncate": self.get("rope.scaling.yarn_truncate", bool, True)}


def sampling_defaults(metadata: dict[str, Any]) -> Config:
    given = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}
