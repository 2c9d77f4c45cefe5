"""config.json and generation_config.json."""

from typing import Any

import msgspec

from outrider.loading.repository import Repository
from outrider.sampling_params import SamplingParams
from outrider.validation import parse

TEXT_CONFIGS = ("text_config", "llm_config", "language_config")  # in a multimodal model's


def read_config(repository: Repository) -> dict[str, Any]:
    """As it is stored, with any quantisation settings that are kept beside it."""
    stored = repository.read_json("config.json")
    if stored is None:
        raise ValueError(f"{repository.name} has no config.json")
    return stored if stored.get("quantization_config") else stored | _beside(repository)


def _beside(repository: Repository) -> dict[str, Any]:
    """ModelOpt writes it to a file of its own, as AutoGPTQ and AutoAWQ once did."""
    if modelopt := repository.read_json("hf_quant_config.json"):
        settings = modelopt.get("quantization", modelopt)
        return {"quantization_config": {"quant_method": "modelopt"} | settings}
    if gptq := repository.read_json("quantize_config.json"):
        return {"quantization_config": {"quant_method": "gptq"} | gptq}
    if awq := repository.read_json("quant_config.json"):
        sizes = {"bits": awq.get("w_bit", 4), "group_size": awq.get("q_group_size", 128)}
        return {"quantization_config": {"quant_method": "awq"} | sizes | awq}
    return {}


def check_stored_format(repository: Repository, expected: str) -> None:
    scheme = (
        {"quant_method": "gguf"}
        if repository.gguf
        else read_config(repository).get("quantization_config") or {}
    )
    found = str(scheme.get("quant_method", "unquantised")).lower()
    if found.replace("_", "-") != expected.replace("_", "-"):
        raise ValueError(
            f"quantization: {repository.name} is stored as {found}, not {expected}; leave the "
            "option out, or quantise at load with int8 or int4"
        )


def merge_config(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """With all of RoPE's settings in `rope_parameters`, and with no model type."""
    config = {
        k: v for k, v in (stored | overrides).items() if k not in ("model_type", "rope_scaling")
    }
    try:
        rope = _rope_settings(stored)
        if overrides.keys() & {"rope_scaling", "rope_parameters"}:  # replaced, not blended
            kept = ("rope_theta", "partial_rotary_factor")
            rope = {k: v for k, v in rope.items() if k in kept or isinstance(v, dict)}
        return config | {"rope_parameters": rope | _rope_settings(overrides) or None}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"config.json: its RoPE settings are malformed: {error}") from error


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Merges every spelling. transformers would drop the new one on meeting the old."""
    given = config.get("rope_parameters") or {}
    if any(isinstance(each, dict) for each in given.values()):  # a set for each kind of layer
        return given | _rope_settings({"rope_scaling": config.get("rope_scaling")})
    loose = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    settings = {key: config[key] for key in loose if config.get(key) is not None}
    if scaling := config.get("llama_4_scaling"):
        settings["llama_4_scaling_beta"] = scaling["beta"]
        settings["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    for section in (given, config.get("rope_scaling") or {}):
        settings |= section
        if "type" in settings:
            settings["rope_type"] = section.get("rope_type", settings.pop("type"))
    return settings


class GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: int | None = None

    @property
    def eos_ids(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())

    def overridden(self, values: dict[str, Any], keeps_own: bool = True) -> "GenerationConfig":
        own = msgspec.structs.asdict(self) if keeps_own else {}
        values = {"max_new_tokens" if k == "max_tokens" else k: v for k, v in values.items()}
        if unknown := values.keys() - {*self.__struct_fields__} | values.keys() & {"eos_token_id"}:
            raise ValueError(
                f"override_generation_config: {min(unknown)!r} is not a sampling default"
            )
        if values.get("max_new_tokens") == -1:  # llama-server's "no limit"
            values["max_new_tokens"] = None
        own |= {"eos_token_id": self.eos_token_id} | (
            {"do_sample": None} if "temperature" in values else {}
        )
        return parse(own | values, GenerationConfig, "override_generation_config")

    def sampling_params(self) -> SamplingParams:
        values = {
            "temperature": 0.0 if self.do_sample is False else self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "max_tokens": self.max_new_tokens,
        }
        given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        if self.do_sample is False:  # the filters are idle then, and often nonsense
            given = {k: v for k, v in given.items() if k not in ("top_p", "top_k", "min_p")}
        try:
            return SamplingParams(**given)
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}") from None


def read_generation_config(repository: Repository, overrides: dict[str, Any]) -> GenerationConfig:
    """The model's sampling defaults. An end-of-sequence id counts in whichever file it stands."""
    name = "generation_config.json"
    given = [each.read_json(name) or {} for each in (repository, repository.adapter) if each]
    generation = parse(given[0] | given[-1], GenerationConfig, name)
    stored = repository.read_json("config.json") or {}
    config = (next(filter(None, map(stored.get, TEXT_CONFIGS)), {})) | stored | overrides
    in_config = parse({"eos_token_id": config.get("eos_token_id")}, GenerationConfig, "config.json")
    generation.eos_token_id = sorted(generation.eos_ids | in_config.eos_ids)
    return generation
