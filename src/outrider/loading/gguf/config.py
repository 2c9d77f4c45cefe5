"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

from collections.abc import Callable
from typing import Any

from outrider.loading.index import StoredTensor
from outrider.validation import Count, Positive, checked

Config = dict[str, Any]

MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "minimax-m2": "minimax_m2",
    "deepseek2": "deepseek_v3",
    "deepseek32": "deepseek_v32",
    "glm-dsa": "glm_moe_dsa",
}
SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func
SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
REQUIRED: Any = object()


class ConfigWriter:
    """`read_floats` gives the values of a small tensor."""

    def __init__(
        self,
        metadata: dict[str, Any],
        tensors: dict[str, StoredTensor],
        read_floats: Callable[[StoredTensor], list[float]],
    ) -> None:
        self._metadata, self._tensors, self._read_floats = metadata, tensors, read_floats
        self._architecture = str(metadata.get("general.architecture"))
        if self._architecture not in MODEL_TYPES:
            raise ValueError(
                f"unsupported architecture {self._architecture}; these are supported: "
                + ", ".join(MODEL_TYPES)
            )
        if "token_embd.weight" not in tensors:
            raise ValueError("it has no token_embd.weight, so it is not a whole model")

    def config(self) -> Config:
        model_type, heads = MODEL_TYPES[self._architecture], self._get("attention.head_count")
        draft_layers = self._get("nextn_predict_layers", Count, 0)
        common = {
            "model_type": model_type,
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": self._get("embedding_length"),
            "intermediate_size": self._get("feed_forward_length", Count, 0) or 1,
            "num_hidden_layers": self._get("block_count") - draft_layers,
            "num_nextn_predict_layers": draft_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": self._get("attention.head_count_kv", default=heads),
            "max_position_embeddings": self._get("context_length"),
            "rms_norm_eps": self._get("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "rope_parameters": self._rope(),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        is_latent = model_type.startswith(("deepseek", "glm"))
        return common | (self._deepseek(common) if is_latent else self._llama(common))

    def _llama(self, common: Config) -> Config:
        model_type, width = common["model_type"], common["hidden_size"]
        size = self._get("attention.key_length", default=width // common["num_attention_heads"])
        rotary = {"partial_rotary_factor": self._get("rope.dimension_count", default=size) / size}
        config = {
            "head_dim": size,
            "rope_parameters": common["rope_parameters"] | rotary,
            "attention_bias": "blk.0.attn_output.bias" in self._tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self._tensors,
        }
        if "llama_4_scaling_beta" in common["rope_parameters"]:
            raise ValueError("attention.temperature_scale (Ministral 3) is not supported")
        if model_type in ("qwen3_moe", "minimax_m2"):
            return config | self._experts(common)
        if self._get("expert_count", Count, 0):
            raise ValueError(f"{self._architecture} with experts (Mixtral) is not supported")
        if model_type in ("llama", "mistral"):
            window = self._get("attention.sliding_window", Count, 0) or None
            config |= {"sliding_window": window, "model_type": "mistral" if window else model_type}
        return config

    def _experts(self, common: Config) -> Config:
        count, inner = self._get("expert_count"), self._expert_width()
        chosen = {"num_experts_per_tok": self._get("expert_used_count")}
        if common["model_type"] == "minimax_m2":
            return chosen | {"num_local_experts": count, "intermediate_size": inner}
        return chosen | {
            "num_experts": count,
            "moe_intermediate_size": inner,
            "norm_topk_prob": True,
        }

    def _expert_width(self) -> int:
        downs = (each for key, each in self._tensors.items() if ".ffn_down_exps." in key)
        return next((each.shape[-1] for each in downs), 1)

    def _deepseek(self, common: Config) -> Config:
        # Files with the expansion in two parts give the latent's sizes under the plain keys.
        key, value = (
            self._get(f"attention.{part}_length_mla", Count, 0)
            or self._get(f"attention.{part}_length")
            for part in ("key", "value")
        )
        rotary, groups = (
            self._get("rope.dimension_count"),
            self._get("expert_group_count", Count, 0),
        )
        config = {
            "num_key_value_heads": common["num_attention_heads"],
            "q_lora_rank": self._get("attention.q_lora_rank", Count, 0) or None,
            "kv_lora_rank": self._get("attention.kv_lora_rank"),
            "qk_nope_head_dim": key - rotary,
            "qk_rope_head_dim": rotary,
            "v_head_dim": value,
            "first_k_dense_replace": self._get("leading_dense_block_count", Count, 0),
            "moe_intermediate_size": self._expert_width(),
            "n_routed_experts": self._get("expert_count", Count, 0) or 1,
            "n_shared_experts": self._get("expert_shared_count", Count, 0),
            "num_experts_per_tok": self._get("expert_used_count", Count, 0) or 1,
            "n_group": groups or 1,
            "topk_group": self._get("expert_group_used_count", Count, 0) or groups or 1,
            "norm_topk_prob": self._get("expert_weights_norm", bool, False),
            "routed_scaling_factor": self._get("expert_weights_scale", float, 0.0) or 1.0,
        }
        if self._architecture != "deepseek2":
            return config | self._indexer(range(common["num_hidden_layers"]))
        has_bias = any(".exp_probs_b." in key for key in self._tensors)
        gating = self._get("expert_gating_func", Count, 0) or (SIGMOID if has_bias else SOFTMAX)
        if gating == SIGMOID:
            return config
        if gating != SOFTMAX or config["norm_topk_prob"]:
            raise ValueError("its experts are routed neither as DeepSeek-V2's nor as V3's")
        method = "group_limited_greedy" if groups > 1 else "greedy"
        return config | {"model_type": "deepseek_v2", "topk_method": method}

    def _indexer(self, layers: range) -> Config:
        stored = [f"blk.{i}.indexer.attn_k.weight" in self._tensors for i in layers]
        selects = self._get("attention.indexer.types", list[bool], stored)
        return {
            "index_n_heads": self._get("attention.indexer.head_count"),
            "index_head_dim": self._get("attention.indexer.key_length"),
            "index_topk": self._get("attention.indexer.top_k"),
            "indexer_types": ["full" if own else "shared" for own in selects[: len(layers)]],
        }

    def _rope(self) -> Config:
        context, kind = self._get("context_length"), self._get("rope.scaling.type", str, "linear")
        factor = self._get("rope.scaling.factor", float, self._get("rope.scale_linear", float, 0.0))
        factor = 1.0 if kind == "none" else factor or 1.0
        trained = self._get("rope.scaling.original_context_length", Count, 0) or context
        rope = {"rope_theta": self._get("rope.freq_base", float, 10_000.0), "rope_type": "default"}
        if beta := self._get("attention.temperature_scale", float, 0.0):
            trained = self._get("attention.temperature_length", default=trained)
            rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained}
        stretched = {"factor": factor, "original_max_position_embeddings": trained}
        if kind == "yarn":
            return rope | stretched | {"rope_type": "yarn"} | self._yarn()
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
                "attention_factor": self._get("rope.scaling.attn_factor", float, 1.0),
                "factor": context / trained,
                "original_max_position_embeddings": trained,
            }
        if kind not in ("none", "linear"):
            raise ValueError(f"the RoPE scaling {kind!r} is not supported")
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}

    def _yarn(self) -> Config:
        multiplier = self._get("rope.scaling.yarn_log_multiplier", float, 0.0)
        magnitude = multiplier if self._architecture == "mistral3" else 10 * multiplier
        settings = {
            "beta_fast": self._get("rope.scaling.yarn_beta_fast", float, 0.0),
            "beta_slow": self._get("rope.scaling.yarn_beta_slow", float, 0.0),
            "attention_factor": self._get("rope.scaling.yarn_attn_factor", float, 0.0),
            "mscale": magnitude,
            "mscale_all_dim": magnitude,
        }
        given = {name: value for name, value in settings.items() if value}
        return given | {"truncate": self._get("rope.scaling.yarn_truncate", bool, True)}

    def _get(self, key: str, kind: Any = Positive, default: Any = REQUIRED) -> Any:
        name = f"{self._architecture}.{key}"
        if name in self._metadata:
            return checked(name, self._metadata[name], kind)
        if default is REQUIRED:
            raise ValueError(f"its metadata lacks {name}")
        return default


def sampling_defaults(metadata: dict[str, Any]) -> Config:
    given = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}
