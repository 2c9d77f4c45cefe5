"""A checkpoint that has been found and checked, in a form that can be sent to a stage."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import torch

from outrider.config.options import EngineOptions
from outrider.layers.weights import Blocks, Experts, Linear, Precision, Table, Weight, layout_key
from outrider.loading.config import read_config
from outrider.loading.listing import index_tensors, main_dtype
from outrider.loading.repository import Repository
from outrider.loading.tensors import Index, TensorReader, stored_form
from outrider.modeling.decoder import Decoder
from outrider.models import MODEL_TYPES, family_config
from outrider.quant.quantized import Layout
from outrider.quant.schemes import Scheme, read_scheme

# Kimi-K2.5 and K2.6 wrap a text model, beside a vision tower.
TEXT_PREFIX, VISION_PREFIXES = "language_model.", ("vision_tower.", "mm_projector.")
# RoPE's frequencies follow from the config, and the cache has scales of its own.
SPARE_SUFFIXES = (
    ".rotary_emb.inv_freq",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
    ".output_scale",
)


class ModelSource(msgspec.Struct):
    config: dict[str, Any]
    index: Index | None  # None stands for random weights
    precision: Precision
    # What a drafter on the last stage needs of the model
    taps: list[int] = []
    lends_embedding: bool = False
    lends_output: bool = False

    def relocate(self, model: str) -> None:
        """On another machine than node 0: `model` is the name or path that it was given."""
        if self.index:
            self.index.origin = self.index.origin.on_this_machine(model)

    def declare(self) -> Decoder:
        model = family_config(self.config).declare()
        model.taps, model.lends_embedding = self.taps, self.lends_embedding
        model.lends_output = self.lends_output
        return model

    def weight_bytes(self, layers: range | None = None) -> int:
        model = self.declare()
        return self.precision.bytes_of(model.weights(layers or model.all_layers))


def describe_model(repository: Repository, options: EngineOptions) -> ModelSource:
    """From the config alone, or from a GGUF file's header."""
    source = _from_config(repository, options)
    if repository.gguf:
        _find_tensors(source, repository, options)
    return source


def open_model(repository: Repository, options: EngineOptions) -> ModelSource:
    source = _from_config(repository, options)
    if options.load_format == "dummy":
        source.precision = Precision(source.precision.dtype_name, options.quantization)
        return source
    weights = _find_tensors(source, repository, options)
    if repository.gguf:
        repository.gguf.note_requantized()
    fetch_if_alone(weights, source.index, options)
    return source


def _from_config(repository: Repository, options: EngineOptions) -> ModelSource:
    """A bad config is refused before any weights are downloaded."""
    config = read_config(repository, options.hf_overrides or {}, MODEL_TYPES)
    scheme, model = read_scheme(config), family_config(config).declare()
    dtype = (config.get("dtype") or "bfloat16") if options.dtype == "auto" else options.dtype
    layouts = planned_layouts(scheme, model.weights(model.all_layers))
    precision = Precision(dtype, options.quantization, layouts, scheme.reordered)
    return ModelSource(config, None, precision)


def planned_layouts(scheme: Scheme, weights: Iterable[Weight]) -> dict[str, Layout]:
    planned = {layout_key(name): scheme.planned_layout(name) for name in _projections(weights)}
    return {key: layout for key, layout in planned.items() if layout}


def _projections(weights: Iterable[Weight]) -> Iterator[str]:
    """What quantisers take on, with one expert standing for its layer's."""
    for weight in weights:
        if isinstance(weight, Experts | Blocks):
            weight = weight.members[0] if isinstance(weight, Experts) else weight.whole
        if isinstance(weight, Linear) and weight.role in ("projection", "expert"):
            yield from (name + weight.suffix for name in weight.outputs)


def _find_tensors(
    source: ModelSource, repository: Repository, options: EngineOptions
) -> list[Weight]:
    """Gives the source its index and its true precision. Returns the weights that were checked."""
    family = family_config(source.config)

    def declared_name(name: str) -> str | None:
        is_text = not name.startswith(VISION_PREFIXES)
        return family.canonical_name(name.removeprefix(TEXT_PREFIX)) if is_text else None

    index = index_tensors(repository, read_scheme(source.config)).renamed(declared_name)
    if index.scheme.method in ("awq", "gptq") and not any(".qweight" in n for n in index.tensors):
        raise ValueError(
            f"{repository.name} has no quantised tensors, though its config.json says "
            f"{index.scheme.method}; remove the quantization_config"
        )
    model = source.declare()
    _resolve_tying(source.config, model, index, _is_alone(options))
    if model.head is model.embedding and not source.config["tie_word_embeddings"]:
        model = source.declare()
    own = index.renamed(lambda name: None if _is_draft_layer(name, model, source.config) else name)
    weights, dtype = model.weights(model.all_layers), source.precision.dtype_name
    layouts = check_tensors(repository.name, weights, own, model.spare_prefixes)
    if options.dtype == "auto" and not repository.gguf:
        dtype = main_dtype(index)
    source.index = index
    source.precision = Precision(dtype, options.quantization, layouts, index.scheme.reordered)
    return weights


def _is_alone(options: EngineOptions) -> bool:
    return (options.nnodes or 1) == 1


def fetch_if_alone(weights: Iterable[Weight], index: Index | None, options: EngineOptions) -> None:
    """Among several machines, each stage fetches only what it loads."""
    if index and _is_alone(options):
        # No other machine will have an absent shard, even if it holds only a draft layer.
        TensorReader(index).fetch(name for name, each in index.tensors.items() if not each.dtype)
        fetch_tensors(weights, index)


def fetch_tensors(weights: Iterable[Weight], index: Index | None) -> None:
    """Downloads the files that hold these weights, and refuses any that is absent or cut short."""
    TensorReader(index).fetch(name for weight in weights for name in weight.shapes())


def _is_draft_layer(name: str, model: Decoder, config: dict[str, Any]) -> bool:
    layer, count = re.match(r"model\.layers\.(\d+)\.", name), config.get("num_nextn_predict_layers")
    beyond = int(layer[1]) - len(model.all_layers) if layer else -1
    return name.startswith("mtp.") or 0 <= beyond < (count or 0)


def _resolve_tying(config: dict[str, Any], model: Decoder, index: Index, is_alone: bool) -> None:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
    embedding, head = f"{model.embedding_name}.weight", f"{model.head_name}.weight"
    if not config["tie_word_embeddings"] or head not in index:
        return
    if embedding not in index and head in index.tensors:
        index.tensors[embedding] = index.tensors.pop(head)
        return
    reader, shape = TensorReader(index), (model.vocab_size, model.width)
    # Comparing them on node 0 of several would fetch a shard that it has no other use for.
    comparable = is_alone and embedding in index and head in index.tensors
    if comparable and torch.equal(*(reader.read(name, shape) for name in (embedding, head))):
        for part in index.parts(head).values():
            del index.tensors[part]
    else:
        config["tie_word_embeddings"] = False


def check_tensors(
    owner: str, weights: list[Weight], index: Index, spare_prefixes: Sequence[str] = ()
) -> dict[str, Layout]:
    """Returns the layouts of those that are stored in few bits."""
    expected = {name: shape for weight in weights for name, shape in weight.shapes().items()}
    if missing := [name for name in expected if name not in index]:
        raise ValueError(f"{owner} is missing tensors: {_some(missing)}")
    used = {part for name in expected for part in index.parts(name).values()}
    # AutoGPTQ writes a bias of zeros for a module that has none.
    used |= {name.removesuffix("qweight") + "bias" for name in used if name.endswith(".qweight")}
    if unused := [
        name
        for name in index.tensors.keys() - used
        if not (name.startswith(tuple(spare_prefixes)) or name.endswith(SPARE_SUFFIXES))
    ]:
        raise ValueError(f"{owner} has tensors that its config leaves unused: {_some(unused)}")
    indices, layouts = {each.name for each in weights if isinstance(each, Table) and each.below}, {}
    first_found: dict[str, Layout | None] = {}
    for name, shape in expected.items():
        try:
            form = stored_form(index, name, shape, name in indices)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None
        is_quantized_elsewhere = form is None and len(index.parts(name)) > 1
        planned = index.scheme.planned_layout(name) if is_quantized_elsewhere else None
        layout = form.layout if form else planned
        is_routed = form and name != layout_key(name)
        if is_routed and first_found.setdefault(layout_key(name), layout) != layout:
            raise ValueError(f"{owner}: {name} is in another format than its layer's other experts")
        if layout:
            layouts[layout_key(name)] = layout
    return layouts


def _some(names: Collection[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
