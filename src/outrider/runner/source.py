"""A checkpoint that has been found and checked, in a form that can be sent to a stage."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import msgspec
import torch
from msgspec.structs import replace

from outrider.config.options import EngineOptions
from outrider.distributed.parallel import NO_PEERS, Peers
from outrider.layers.precision import Precision, layout_key
from outrider.layers.scope import Scope
from outrider.layers.weights import Weight
from outrider.loading.adapter import read_settings, with_adapter
from outrider.loading.index import ADAPTER_FILES, Index, StoredTensor
from outrider.loading.listing import index_tensors, main_dtype
from outrider.loading.naming import spellings, text_name, unread_files
from outrider.loading.origin import Origin
from outrider.loading.packed import Manifest, checksum_of, read_manifest
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader, find_tensor
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Config, Family
from outrider.quant.layouts import Layout
from outrider.quant.schemes import Scheme, read_scheme
from outrider.runner.families import parse_family, resolve_config

logger = logging.getLogger("outrider")

# RoPE's frequencies follow from the config, and the cache has scales of its own.
SPARE_SUFFIXES = (
    ".rotary_emb.inv_freq",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
    ".output_scale",
)


class WeightSource(msgspec.Struct, frozen=True):
    index: Index | None  # None stands for random weights
    precision: Precision

    @property
    def file_bytes(self) -> int:
        return sum(mark.size for mark in self.index.marks.values()) if self.index else 0

    def on_this_machine(self, model: str) -> Self:
        """On another machine than node 0: `model` is the name or path that it was given."""
        if self.index is None:
            return self
        origin = self.index.origin.on_this_machine(model)
        return replace(self, index=replace(self.index, origin=origin))


class ModelSource(WeightSource, frozen=True):
    config: Config
    doubt: str | None = None  # about its size, if only its config has been read

    def declare(self, peers: Peers = NO_PEERS, context: int = 0) -> Decoder:
        return parse_family(self.config).declare(Scope("", peers, context))


def describe_model(repository: Repository, options: EngineOptions) -> ModelSource:
    """From the config alone, or from a GGUF file's header or a packed model's manifest."""
    if manifest := read_manifest(repository):
        return _from_manifest(manifest, repository, options)[0]
    source = _from_config(repository, options)
    if repository.gguf:
        return _with_tensors(source, repository, options)[0]
    if repository.adapter:
        read_settings(repository.adapter)
    if doubt := parse_family(source.config).doubt(source.config):
        source = replace(source, doubt=doubt)
    return source


def open_model(repository: Repository, options: EngineOptions) -> ModelSource:
    manifest = read_manifest(repository)
    if options.load_format == "dummy":
        source = (describe_model if manifest else _from_config)(repository, options)
        precision = Precision(source.precision.dtype_name, source.precision.quantization)
        return replace(source, index=None, precision=precision)
    if manifest:
        source, weights = _from_manifest(manifest, repository, options)
    else:
        source, weights = _with_tensors(_from_config(repository, options), repository, options)
    if repository.gguf:
        repository.gguf.note_requantized()
    fetch_if_alone(weights, source.index, options)
    return source


def _from_config(repository: Repository, options: EngineOptions) -> ModelSource:
    """A bad config is refused before any weights are downloaded."""
    config = resolve_config(repository, options.hf_overrides or {})
    scheme, model = read_scheme(config), parse_family(config).declare(Scope())
    dtype = (config.get("dtype") or "bfloat16") if options.dtype == "auto" else options.dtype
    layouts = planned_layouts(scheme, model.config, model.weights(model.all_layers))
    precision = Precision(dtype, options.quantization, layouts, scheme.reordered)
    return ModelSource(None, precision, config)


def _from_manifest(
    manifest: Manifest, repository: Repository, options: EngineOptions
) -> tuple[ModelSource, list[Weight]]:
    _refuse_adapter(repository, "a packed model")
    config, stored = manifest.config, repository.folder / "config.json"
    is_edited = not stored.is_file() or checksum_of(stored.read_bytes()) != manifest.config_checksum
    if options.hf_overrides or is_edited:
        edited = repository.read_json("config.json") or {}
        overrides = {key: edited.get(key, value) for key, value in manifest.overrides.items()}
        config = resolve_config(repository, overrides | (options.hf_overrides or {}))
    index = manifest.index(repository.origin)
    model = parse_family(config).declare(Scope())
    precision = Precision(
        manifest.dtype if options.dtype == "auto" else options.dtype,
        options.quantization or manifest.quantization,
        _check_model(repository.name, model, index, config),
        reordered=any(name.endswith(".order") for name in index.tensors),
        packed_as=(manifest.dtype, manifest.quantization),
    )
    return ModelSource(index, precision, config), model.weights(model.all_layers)


def planned_layouts(scheme: Scheme, family: Family, weights: Iterable[Weight]) -> dict[str, Layout]:
    """A scheme names modules as the checkpoint does. Those that it names in full are put through
    the family's renaming, to see what becomes of them."""
    if scheme.method is None:
        return {}
    keys = [f"{module}.weight" for module in scheme.named]
    named = Index(Origin(""), {key: StoredTensor("", key) for key in keys}, {})
    named = family.adapt(family.adapt_safetensors(named.renamed(text_name)))
    layouts = {}
    for weight in weights:
        for name in weight.projections() or (name for name in weight.shapes() if "lm_head" in name):
            stored = named.tensors.get(named.view(name).source)
            if stored or weight.projections():
                layouts[layout_key(name)] = scheme.planned_layout(
                    *[stored.key] if stored else spellings(name)
                )
    return {key: layout for key, layout in layouts.items() if layout}


def _refuse_adapter(repository: Repository, kind: str) -> None:
    if repository.adapter:
        raise ValueError(
            f"the adapter {repository.adapter.name} cannot be merged into {kind}; give the model's "
            "16-bit safetensors, and set quantization"
        )


def _with_tensors(
    source: ModelSource, repository: Repository, options: EngineOptions
) -> tuple[ModelSource, list[Weight]]:
    """With its index and its true precision. Also returns the weights that were checked."""
    model, dtype = source.declare(), source.precision.dtype_name
    family = model.config
    index = open_index(repository, family, read_scheme(source.config))
    if index.scheme.method in ("awq", "gptq") and not any(".qweight" in n for n in index.tensors):
        raise ValueError(
            f"{repository.name} has no quantised tensors, though its config.json says "
            f"{index.scheme.method}; remove the quantization_config"
        )
    embedding = index.tensors.get(f"{model.embedding_name}.weight")
    if embedding and embedding.file in ADAPTER_FILES:  # it may have added tokens
        source = replace(source, config=source.config | {"vocab_size": embedding.shape[0]})
        model = source.declare()
    if family.tie_word_embeddings and not _stays_tied(model, index, _is_alone(options)):
        source = replace(source, config=source.config | {"tie_word_embeddings": False})
        model = source.declare()
    layouts = _check_model(repository.name, model, index, source.config)
    if options.dtype == "auto" and not repository.gguf:
        dtype = main_dtype(index)
    precision = Precision(dtype, options.quantization, layouts, index.scheme.reordered)
    return ModelSource(index, precision, source.config), model.weights(model.all_layers)


def open_index(repository: Repository, family: Family, scheme: Scheme) -> Index:
    """A checkpoint's tensors, as the family declares them."""
    if repository.gguf:
        _refuse_adapter(repository, "a GGUF file")
        return family.adapt(family.adapt_gguf(repository.gguf.index(family.gguf_names)))
    index = index_tensors(repository, scheme)
    if unread := unread_files(repository.folder, index):
        logger.warning("%s has weights that are not loaded: %s", repository.name, _some(unread))
    index = index.renamed(text_name)
    if adapter := repository.adapter:
        try:
            index = with_adapter(index, adapter, text_name)
        except ValueError as error:
            raise ValueError(f"the adapter {adapter.name}: {error}") from None
    return family.adapt(family.adapt_safetensors(index))


def _check_model(owner: str, model: Decoder, index: Index, config: Config) -> dict[str, Layout]:
    own = index.renamed(lambda name: None if _is_draft_layer(name, model, config) else name)
    spare = [prefix for scope in model.scopes for prefix in scope.spare_prefixes]
    return check_tensors(owner, model.weights(model.all_layers), own, spare)


def _is_alone(options: EngineOptions) -> bool:
    return (options.nnodes or 1) == 1


def fetch_if_alone(weights: Iterable[Weight], index: Index | None, options: EngineOptions) -> None:
    """Among several machines, each stage fetches only what it loads."""
    if index and _is_alone(options):
        # No other machine will have an absent shard, even if it holds only a draft layer.
        TensorReader(index).fetch(name for name, each in index.tensors.items() if not each.dtype)
        TensorReader(index).fetch(name for weight in weights for name in weight.shapes())


def _is_draft_layer(name: str, model: Decoder, config: Config) -> bool:
    layer, count = re.match(r"model\.layers\.(\d+)\.", name), config.get("num_nextn_predict_layers")
    beyond = int(layer[1]) - len(model.all_layers) if layer else -1
    return name.startswith("mtp.") or 0 <= beyond < (count or 0)


def _stays_tied(model: Decoder, index: Index, is_alone: bool) -> bool:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
    embedding, head = f"{model.embedding_name}.weight", f"{model.head_name}.weight"
    if head not in index:
        return True
    if embedding not in index and head in index.tensors:
        index.tensors[embedding] = index.tensors.pop(head)
        return True
    reader, shape = TensorReader(index), (model.vocab_size, model.width)
    # Comparing them on node 0 of several would fetch a shard that it has no other use for.
    comparable = is_alone and embedding in index and head in index.tensors
    if not (comparable and torch.equal(*(reader.read(name, shape) for name in (embedding, head)))):
        return False
    for part in index.parts(head).values():
        del index.tensors[part]
    return True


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
    # A stack may have more items than the config has experts.
    taken = {(view.source, view.item) for view in map(index.view, expected)}
    items = {
        n for n, view in index.views.items() if view.item and (view.source, view.item) not in taken
    }
    if unused := [
        name
        for name in (index.tensors.keys() | items) - used
        if not (name.startswith(tuple(spare_prefixes)) or name.endswith(SPARE_SUFFIXES))
    ]:
        raise ValueError(f"{owner} has tensors that its config leaves unused: {_some(unused)}")
    indices = {name for each in weights if each.holds_integers for name in each.shapes()}
    layouts: dict[str, Layout] = {}
    first_found: dict[str, Layout | None] = {}
    for name, shape in expected.items():
        try:
            form = find_tensor(index, name, shape, name in indices)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None
        is_quantized_elsewhere = form is None and len(index.parts(name)) > 1
        planned = (
            index.scheme.planned_layout(_stored_name(index, name))
            if is_quantized_elsewhere
            else None
        )
        layout = form.layout if form else planned
        is_routed = form and name != layout_key(name)
        if is_routed and first_found.setdefault(layout_key(name), layout) != layout:
            raise ValueError(f"{owner}: {name} is in another format than its layer's other experts")
        if layout:
            layouts[layout_key(name)] = layout
    return layouts


def _stored_name(index: Index, name: str) -> str:
    return index.tensors[next(iter(index.parts(name).values()))].key.rpartition(".")[0]


def _some(names: Collection[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
