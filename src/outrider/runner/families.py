"""Which family a checkpoint is of, and its config."""

import logging

import msgspec

from outrider.loading.config import TEXT_CONFIGS, read_config
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.repository import Repository
from outrider.modeling.family import Config, Family
from outrider.modeling.settings import completed, unknown_keys
from outrider.models import families
from outrider.validation import parse

logger = logging.getLogger("outrider")

GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel")
# These change how their text model reads a prompt.
REFUSED_WRAPPERS = ("paligemma", "shieldgemma2")
TIED_WRAPPERS = ("mistral3", "internvl")  # unless their configs say otherwise
SIZES = {"vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"}
SIZES |= {"num_hidden_layers", "num_attention_heads"}


def parse_family(config: Config) -> Family:
    return parse(config, families()[config["model_type"]], "config.json")


def stored_config(repository: Repository) -> Config:
    """The text model's. A GGUF file's metadata is given as a config.json."""
    if not (gguf := repository.gguf):
        return _text_model(read_config(repository))
    try:
        return _from_gguf(gguf.metadata) | {"dtype": gguf.dtype}
    except ValueError as error:
        raise ValueError(f"{gguf.name}: {error}") from None


def resolve_config(repository: Repository, overrides: Config) -> Config:
    """In today's spelling, with its family's model type and defaults."""
    stored = stored_config(repository)
    family = _family_of(stored | overrides)
    overrides = overrides | (overrides.get("text_config") or {})  # as a wrapper's are written
    overrides.pop("text_config", None)
    config = completed(family, _left_out_sizes(family, stored | overrides) | stored, overrides)
    unknown = unknown_keys(family, config)
    if gguf := repository.gguf:
        unknown = gguf.metadata.unread() + [key for key in unknown if key in overrides]
    if unknown and not repository.has_warned:
        repository.has_warned = True
        logger.warning(
            "%s has settings that %s models are not known to have, and they are ignored: %s. If "
            "one changes the maths, the text will be wrong",
            repository.name,
            family.model_type,
            ", ".join(unknown),
        )
    return config


def _left_out_sizes(family: type[Family], config: Config) -> Config:
    """A wrapper's config omits sizes that equal transformers' defaults. The tensors check them."""
    required = {each.name for each in msgspec.structs.fields(family) if each.required}
    if not (missing := SIZES & required - config.keys() - family.defaults.keys()):
        return {}
    from transformers import CONFIG_MAPPING  # takes a second, and most models never need it

    if family.model_type not in CONFIG_MAPPING:
        return {}
    usual = CONFIG_MAPPING[family.model_type]()
    return {key: getattr(usual, key) for key in missing if hasattr(usual, key)}


def _text_model(stored: Config) -> Config:
    text = next((stored[key] for key in TEXT_CONFIGS if isinstance(stored.get(key), dict)), None)
    if text is None or stored.get("model_type") in REFUSED_WRAPPERS:
        return stored
    family = _of_type(stored.get("model_type")) or _of_type(text.get("model_type"))
    family = family or next(
        (x for x in families().values() if [x.architecture] == text.get("architectures")), None
    )
    if family is None:
        return stored
    if family.is_drafter:  # whose own settings are the outer ones
        text = {key: value for key, value in stored.items() if value is not text} | text
    # Either may say that they are tied, whatever the other's default.
    tied = [each[key] for each in (stored, text) if (key := "tie_word_embeddings") in each]
    text = text | ({"tie_word_embeddings": any(tied)} if tied else {})
    if not tied and stored.get("model_type") in TIED_WRAPPERS:
        text = text | {"tie_word_embeddings": True}
    # As in transformers, only the inner settings count. These are kept so as to be named.
    read = {*family.__struct_fields__, "rope_scaling", "rope_theta", "final_logit_softcapping"}
    read -= {"tie_word_embeddings", *SIZES}
    inner = [*text.values(), *(text.get("rope_parameters") or {}).values()]
    outer = {
        f"{key} (outside text_config)": stored[key]
        for key in read & stored.keys()
        if stored[key] not in inner
    }
    return (
        text
        | outer
        | {
            "architectures": [family.architecture],
            "text_type": text.get("model_type"),
            "dtype": next(filter(None, map((stored | text).get, ("dtype", "torch_dtype"))), None),
            "quantization_config": text.get("quantization_config")
            or stored.get("quantization_config"),
        }
    )


def _of_type(model_type: object) -> type[Family] | None:
    for family in families().values():
        if model_type in (family.model_type, *vars(family).get("other_types", ())):
            return family
    return None


def _family_of(config: Config) -> type[Family]:
    known = {family.architecture: family for family in families().values()}
    architectures = config.get("architectures") or []
    for architecture in architectures:
        if architecture in known:
            return known[architecture]
    if family := _of_type(config.get("model_type")):
        # Trainers rename the class. One that comes with code of its own may be another model.
        has_code = any(key.startswith("AutoModel") for key in config.get("auto_map") or ())
        if all(
            name.lower().endswith(family.architecture.lower())
            or (name.endswith(GENERATORS) and not has_code)
            for name in architectures
        ):
            return family
    raise ValueError(
        f"unsupported architecture {', '.join(architectures) or '(unnamed)'} with model_type "
        f"{config.get('model_type')!r}; these are supported: {', '.join(known)}"
    )


def _from_gguf(gguf: GgufMetadata) -> Config:
    subclasses_first = sorted(families().values(), key=lambda family: -len(family.__mro__))
    for family in subclasses_first:
        # Were they inherited, every new variation of Llama would take Llama's files.
        own = vars(family).get("gguf_architectures", ())
        if gguf.architecture in own and family.claims_gguf(gguf):
            return family.from_gguf(gguf) | {"model_type": family.model_type}
    known = sorted({name for family in subclasses_first for name in family.gguf_architectures})
    raise ValueError(
        f"unsupported architecture {gguf.architecture}; these are supported: {', '.join(known)}"
    )
