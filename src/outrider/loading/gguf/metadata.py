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
# Keys that repeat what the tensors' shapes say, or that concern only images
HARMLESS = {
    *("vocab_size", "attention.key_length", "attention.value_length", "embedding_length_out"),
    *("attention.key_length_mla", "attention.value_length_mla", "attention.value_length_swa"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count"),
    *("expert_count", "expert_used_count", "rope.dimension_sections", "n_deepstack_layers"),
    *("rope.scaling.finetuned", "full_attention_interval", "attention.layer_norm_epsilon"),
    "embedding_length_per_layer_input",
}
GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}  # values of expert_gating_func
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
        self._asked: set[str] = set()
        self.architecture = str(metadata.get("general.architecture"))

    def with_embedding(self, shape: tuple[int, int]) -> "GgufMetadata":
        """For a draft head, which may borrow its target's."""
        borrowed = {"token_embd.weight": StoredTensor("", "token_embd.weight", shape)}
        return GgufMetadata(self._metadata, borrowed | self._tensors, self._read_floats)

    def get(self, key: str, kind: Any = Positive, default: Any = REQUIRED) -> Any:
        self._asked.add(key)
        name = f"{self.architecture}.{key}"
        if name in self._metadata:
            value = self._metadata[name]
            # A number may be given once for each layer.
            is_repeated = kind is Positive and isinstance(value, list) and value[1:] == value[:-1]
            return checked(name, value[0] if is_repeated and value else value, kind)
        if default is REQUIRED:
            raise ValueError(f"its metadata lacks {name}")
        return default

    def assume(self, key: str, *values: Any) -> None:
        """The family runs only as if the key had one of these values, or were absent."""
        if (given := self.get(key, Any, values[0])) not in values:
            raise ValueError(f"{self.architecture}.{key} is {given}, which is not supported")

    def unread(self) -> list[str]:
        """The architecture's keys that nobody has asked for."""
        prefix = f"{self.architecture}."
        own = {key.removeprefix(prefix) for key in self._metadata if key.startswith(prefix)}
        return [prefix + key for key in sorted(own - self._asked - HARMLESS)]

    def count(self, key: str) -> int:
        return self.get(key, Count, 0)

    @property
    def layers(self) -> int:
        """Without the draft layers, unless the model is a drafter and has no others."""
        blocks = self.get("block_count")
        return blocks - self.count("nextn_predict_layers") or blocks

    def per_layer(self, key: str) -> list[int]:
        """A hybrid gives 0 for the layers that lack what the key counts."""
        value = self.get(key, Count | list[Count], 0)
        return value if isinstance(value, list) else [value] * self.get("block_count")

    def largest(self, key: str) -> int:
        """Of a size that is the same in all the layers that have it."""
        if len(sizes := set(self.per_layer(key)) - {0}) > 1:
            raise ValueError(
                f"its layers differ in {self.architecture}.{key}, which is not supported"
            )
        return max(sizes, default=0)

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, only the last layer of each `period` is full."""
        layers = self.layers
        given = self.get("attention.sliding_window_pattern", Count | list[bool | int], period)
        if isinstance(given, int):
            given = [given == 0 or (index + 1) % given > 0 for index in range(layers)]
        slides = self.count("attention.sliding_window") > 0
        return ["sliding_attention" if slides and x else "full_attention" for x in given[:layers]]

    def rotating_layers(self) -> list[int]:
        """1 for each layer that has RoPE. Older files leave that to the family."""
        return [int(each) for each in self.get("attention.rope_pattern", list[bool | int], [])]

    def by_layer_type(self, key: str, layer_types: list[str]) -> dict[str, int]:
        """Of a size that differs only between the types."""
        pairs = set(zip(layer_types, self.per_layer(key)))
        if len(pairs) > len(sizes := dict(pairs)):
            raise ValueError(f"its layers of one type differ in {self.architecture}.{key}")
        return dict.fromkeys(("full_attention", "sliding_attention"), max(sizes.values())) | sizes

    def sparse_layers(self) -> list[str]:
        """config.json's `mlp_layer_types`."""
        layers = range(self.layers)
        self.count("leading_dense_block_count")  # which the tensors repeat
        return ["sparse" if self.shape(f"blk.{n}.ffn_gate_inp.weight") else "dense" for n in layers]

    def routing(self, normalized: bool = False) -> Config:
        """Under DeepSeek's names."""
        groups = self.count("expert_group_count") or 1
        return {
            "moe_intermediate_size": self.expert_width,
            "n_routed_experts": self.count("expert_count") or 1,
            "n_shared_experts": self.count("expert_shared_count"),
            "num_experts_per_tok": self.largest("expert_used_count") or 1,
            "n_group": groups,
            "topk_group": self.count("expert_group_used_count") or groups,
            "norm_topk_prob": self.get("expert_weights_norm", bool, normalized),
            "routed_scaling_factor": self.get("expert_weights_scale", float, 0.0) or 1.0,
        }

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

    def common(self, *varying: str) -> Config:
        """The keys that every architecture has. Of sizes that are `varying`, the first layer's."""

        def size(key: str) -> int:
            return self.per_layer(key)[0] if key in varying else self.largest(key)

        if "token_embd.weight" not in self._tensors:
            raise ValueError("it has no token_embd.weight, so it is not a whole model")
        if any(key.startswith("prism.hadamard.") for key in self._metadata):
            raise ValueError("its weights are rotated (prism.hadamard), which is not supported")
        heads = size("attention.head_count") or self.get("attention.head_count")
        return {
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": self.get("embedding_length"),
            "intermediate_size": size("feed_forward_length") or 1,
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": self.get("block_count") - self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": size("attention.head_count_kv") or heads,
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
        # Converters put both attention_factor and attn_factor here. No gain is below 1.
        gain = self.get("rope.scaling.yarn_attn_factor", float, 0.0)
        settings = {
            "beta_fast": self.get("rope.scaling.yarn_beta_fast", float, 0.0),
            "beta_slow": self.get("rope.scaling.yarn_beta_slow", float, 0.0),
            "attn_factor" if gain < 1 else "attention_factor": gain,
            "mscale": magnitude,
            "mscale_all_dim": magnitude,
        }
        given = {name: value for name, value in settings.items() if value}
        return given | {"truncate": self.get("rope.scaling.yarn_truncate", bool, True)}


def sampling_defaults(metadata: dict[str, Any]) -> Config:
    given = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}
