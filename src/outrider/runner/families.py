"""Which family a checkpoint is of, and its config."""

from contextlib import suppress

from outrider.loading.config import complete_config, merge_config, read_config
from outrider.loading.defaults import with_defaults
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.repository import Repository
from outrider.modeling.family import Config, Family
from outrider.models import families
from outrider.validation import parse


def parse_family(config: Config) -> Family:
    return parse(config, families()[config["model_type"]], "config.json")


def stored_config(repository: Repository) -> Config:
    """A GGUF file's metadata, as a config.json."""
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
    stored, overrides = family.standardize(stored), family.standardize(overrides)
    # An override may be spelt otherwise than the key that it replaces, which transformers knows.
    if not overrides and (config := with_defaults(merge_config(stored, {}), family.model_type)):
        with suppress(ValueError):
            parse_family(config)
            return config
    return complete_config(stored, overrides, family.model_type)


def _text_model(stored: Config) -> Config:
    for family in families().values():
        if stored.get("model_type") in vars(family).get("wrappers", ()):
            text = stored.get("text_config", stored) | {"architectures": [family.architecture]}
            text |= {"tie_word_embeddings": True} if stored.get("tie_word_embeddings") else {}
            scheme = text.get("quantization_config") or stored.get("quantization_config")
            return text | {"quantization_config": scheme}
    return stored


def _family_of(config: Config) -> type[Family]:
    known = {family.architecture: family for family in families().values()}
    architectures = config.get("architectures") or []
    for architecture in architectures:
        if architecture in known:
            return known[architecture]
    if not architectures and config.get("model_type") in families():
        return families()[config["model_type"]]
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
