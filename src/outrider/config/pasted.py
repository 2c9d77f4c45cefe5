"""vLLM's and llama-server's options, so that their commands can be pasted. Names have underscores.

What is neither here nor ours is refused as unknown.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from outrider.validation import quoted

logger = logging.getLogger("outrider")


class Same(NamedTuple):
    """We have it under this name. With a dot, it is a key of that option."""

    ours: str
    is_switch: bool = False  # it takes no value


class Tuning(NamedTuple):
    """It only tunes what we lack, so it is passed over with a notice."""

    is_switch: bool = False


class Refused(NamedTuple):
    """It would change the answer, unless it has one of the `idle` values."""

    advice: str
    idle: tuple[str, ...] = ()
    is_switch: bool = False


def _each(names: str, rule: Same | Tuning | Refused) -> dict[str, Same | Tuning | Refused]:
    return dict.fromkeys(names.split(), rule)


_SAMPLING = "override_generation_config"
_ONE_ENGINE = "one engine serves all requests; for several machines, use --nnodes and --node-rank"
TABLE = {
    # vLLM's
    **_each("dp data_parallel_size data_parallel_size_local data_parallel_address", Tuning()),
    **_each("data_parallel_rpc_port data_parallel_backend api_server_count", Tuning()),
    **_each("data_parallel_rank data_parallel_start_rank", Refused(_ONE_ENGINE, ("0",))),
    "headless": Refused(_ONE_ENGINE, is_switch=True),
    **_each("O cc compilation_config kernel_config attention_config attention_backend", Tuning()),
    **_each("moe_backend linear_backend all2all_backend distributed_executor_backend", Tuning()),
    **_each("max_cudagraph_capture_size cudagraph_capture_sizes max_seq_len_to_capture", Tuning()),
    **_each(
        "swap_space cpu_offload_gb num_scheduler_steps scheduling_policy max_logprobs", Tuning()
    ),
    **_each("mm_encoder_tp_mode mm_processor_cache_type mm_processor_cache_gb", Tuning()),
    **_each("limit_mm_per_prompt chat_template_content_format uvicorn_log_level", Tuning()),
    **_each("guided_decoding_backend structured_outputs_config mamba_cache_mode", Tuning()),
    **_each("max_parallel_loading_workers stream_interval safetensors_load_strategy", Tuning()),
    **_each("enable_eplb async_scheduling enable_sleep_mode", Tuning(True)),
    **_each("enable_chunked_prefill enable_flashinfer_autotune language_model_only", Tuning(True)),
    **_each(
        "disable_custom_all_reduce disable_hybrid_kv_cache_manager disable_log_stats", Tuning(True)
    ),
    **_each("disable_log_requests enable_log_requests enable_prompt_tokens_details", Tuning(True)),
    **_each("disable_uvicorn_access_log use_tqdm_on_load enable_reasoning", Tuning(True)),
    "tokenizer_mode": Refused(
        "it is chosen from the model's files",
        ("auto", "hf", "mistral", "deepseek_v32", "deepseek_v4"),
    ),
    "config_format": Refused("a model needs config.json, or is a GGUF file", ("auto", "hf")),
    "config": Refused("give its settings as flags"),
    "reasoning_config": Refused("use --reasoning-parser"),
    "download_dir": Refused("set HF_HUB_CACHE"),
    "hf_token": Refused("set HF_TOKEN"),
    "enable_lora": Refused("--lora PATH merges one adapter at load", is_switch=True),
    "lora_modules": Refused("--lora PATH merges one adapter at load"),
    **_each("task runner convert", Refused("it only generates text", ("auto", "generate", "none"))),
    "rope_scaling": Same("hf_overrides.rope_scaling"),
    "rope_theta": Same("hf_overrides.rope_theta"),
    "ep": Same("enable_expert_parallel", is_switch=True),
    "q": Same("quantization"),
    "speculative_model": Same("speculative_config.model"),
    "num_speculative_tokens": Same("speculative_config.num_speculative_tokens"),
    # llama-server's
    **_each("m hf hf_repo", Same("model")),
    **_each("c ctx_size", Same("max_model_len")),
    **_each("t threads", Same("num_threads")),
    **_each("np parallel", Same("max_num_seqs")),
    **_each("ub ubatch_size", Same("max_num_batched_tokens")),
    **_each("a alias", Same("served_model_name")),
    **_each("md model_draft hfd hf_repo_draft", Same("speculative_config.model")),
    **_each(
        "draft draft_max draft_n spec_draft_n_max",
        Same("speculative_config.num_speculative_tokens"),
    ),
    **_each("n predict n_predict", Same(f"{_SAMPLING}.max_new_tokens")),
    **_each("temp temperature", Same(f"{_SAMPLING}.temperature")),
    **{name: Same(f"{_SAMPLING}.{name}") for name in ("top_k", "top_p", "min_p")},
    **{f"{x}_penalty": Same(f"{_SAMPLING}.{x}_penalty") for x in ("presence", "frequency")},
    "repeat_penalty": Same(f"{_SAMPLING}.repetition_penalty"),
    "cmoe": Same("cpu_moe", is_switch=True),
    "ncmoe": Same("n_cpu_moe"),
    "s": Same("seed"),
    "chat_template_file": Same("chat_template"),
    "chat_template_kwargs": Same("default_chat_template_kwargs"),
    "ssl_key_file": Same("ssl_keyfile"),
    "ssl_cert_file": Same("ssl_certfile"),
    **_each(
        "b batch_size ngl gpu_layers n_gpu_layers ngld gpu_layers_draft n_gpu_layers_draft",
        Tuning(),
    ),
    **_each(
        "tb threads_batch fa flash_attn sm split_mode ts tensor_split mg main_gpu numa", Tuning()
    ),
    **_each("ot override_tensor cache_reuse cram cache_ram fit prio", Tuning()),
    **_each("draft_min draft_p_min threads_http cd ctx_size_draft", Tuning()),
    **_each("jinja mlock no_mmap cb cont_batching metrics slots no_webui no_warmup", Tuning(True)),
    **_each("kvu kv_unified swa_full no_context_shift no_mmproj", Tuning(True)),
    **_each("ctk ctv cache_type_k cache_type_v", Refused("use --kv-cache-dtype int8", ("f16",))),
    "reasoning_format": Refused("use --reasoning-parser none", ("auto", "deepseek")),
    "reasoning_budget": Refused("send thinking_token_budget in requests", ("-1",)),
    **_each("dev devd device_draft", Refused("use --device, as in cuda:0 or cpu")),
    "mmproj": Refused("it reads only text"),
    "context_shift": Refused("a prompt has to fit; raise --max-model-len", is_switch=True),
}

SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
UNSET_BY_MINUS_ONE = ("num_threads", "max_num_seqs", "max_tokens")
# vLLM is told how a checkpoint is stored, where we read that from it.
STORED_FORMATS = re.compile(r"(awq|gptq|fp8|modelopt|compressed.tensors|mxfp4|gguf)(_marlin|_fp4)?")
DRAFTER_TUNING = (
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "attention_backend",
)


def translate(
    given: Mapping[str, Any], ours: Collection[str], spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Under our names, which are `ours`. What is unknown stays as it is."""
    options: dict[str, Any] = {}
    passed_over = []
    for name, value in given.items():
        first, dot, key = name.partition(".")
        match None if first in ours else TABLE.get(first) or TABLE.get(first.removeprefix("no_")):
            case Same(own):
                flat = own.removeprefix(f"{_SAMPLING}.").replace("max_new_tokens", "max_tokens")
                _put(options, flat if flat in ours else own + dot + key, value)
            case Tuning():
                passed_over.append(spell(first))
            case Refused(advice, idle):
                if value is not False and str(value) not in idle:
                    shown = "" if value is True else f" {quoted(value)}"
                    raise ValueError(f"{spell(name)}{shown} is not supported: {advice}")
            case None:
                _put(options, name, value)
    for name in options.keys() & SIZES:
        options[name] = _size(options[name])
    for name in options.keys() & UNSET_BY_MINUS_ONE:
        options[name] = None if options[name] == "-1" else options[name]
    if options.get("load_format") in ("safetensors", "gguf", "pt"):  # the files say which
        options["load_format"] = "auto"
    overrides = options.get("hf_overrides")
    if isinstance(overrides, dict) and isinstance(kind := overrides.get("rope_scaling"), str):
        example = json.dumps({"rope_type": kind, "factor": 4})
        raise ValueError(f"{spell('rope_scaling')}: it needs its factor, as in {example}")
    if str(options.get("kv_cache_dtype")).startswith("fp8"):
        raise ValueError(
            f"{spell('kv_cache_dtype')}: there is no FP8 cache; int8 has the same size"
        )
    if isinstance(drafter := options.get("speculative_config"), dict):
        passed_over += [f"speculative_config's {key}" for key in DRAFTER_TUNING if key in drafter]
        drafter = {key: value for key, value in drafter.items() if key not in DRAFTER_TUNING}
        if drafter.keys() == {"num_speculative_tokens"}:
            drafter["method"] = "auto"
        options["speculative_config"] = drafter | (
            {"method": "mtp"} if str(drafter.get("method")).endswith("_mtp") else {}
        )
    if passed_over:
        logger.warning("Not needed here, and ignored: %s", ", ".join(dict.fromkeys(passed_over)))
    return options


def _put(options: dict[str, Any], name: str, value: Any) -> None:
    """A dotted name sets a key, beside those that the option has."""
    first, dot, rest = name.partition(".")
    if dot:
        _put(inner := dict[str, Any](), rest, _parsed(value))
        value = inner
    if (
        first in options
        and isinstance(old := _parsed(options[first]), dict)
        and isinstance(new := _parsed(value), dict)
    ):
        for key, each in new.items():
            _put(old := dict(old), key, each)
        value = old
    options[first] = _parsed(value) if first == "speculative_config" else value


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        if re.fullmatch(r"-?(\.\d+|\d+\.)", value):
            return float(value)
        return {"True": True, "False": False}.get(value, value)


def _size(value: Any) -> Any:
    """4k is 4,000 and 4K is 4,096. llama-server's 0, and vLLM's -1 and auto, leave it unset."""
    if str(value) in ("auto", "-1") or value == "0":
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", str(value), re.IGNORECASE)):
        return value
    base = 1024 if found[2].isupper() else 1000
    return round(float(found[1]) * base ** (1 + "kmgt".index(found[2].lower())))
