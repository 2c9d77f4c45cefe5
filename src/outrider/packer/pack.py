"""Converts a model's weights as a load would, and writes them down instead of running them."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from outrider import resources
from outrider.config.options import EngineOptions
from outrider.layers.weights import Weight
from outrider.loading.origin import MANIFEST
from outrider.loading.packed import Manifest, checksum_of, read_manifest
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.modeling.family import Config
from outrider.ops.cpu.backend import CpuOps
from outrider.ops.pages import release_freed
from outrider.ops.threads import torch_on_one_thread
from outrider.packer.folder import staged
from outrider.packer.settings import write_settings
from outrider.packer.writer import TensorWriter
from outrider.progress import Advance, progress_bar
from outrider.quant.stored import Stored
from outrider.runner.families import stored_config
from outrider.runner.source import ModelSource, WeightSource, open_model
from outrider.speculation.block import stored_block_head
from outrider.speculation.mtp import stored_draft_layer

logger = logging.getLogger("outrider")


class Rounding(NamedTuple):
    """Gives, for each layer in turn, matrices to write in place of its own."""

    start: Callable[[], Iterator[Mapping[str, Stored]]]  # slow
    growth: float  # the most that they take, as a multiple of those they replace


class Part(NamedTuple):
    """What goes into one file. With one for each layer, a node needs only those of its stages."""

    file: str
    source: WeightSource
    weights: list[Weight]
    is_layer: bool = False


def pack_model(options: EngineOptions, output: Path, rounding: Rounding | None = None) -> int:
    """Returns the bytes written."""
    with staged(output) as folder:
        repository = Repository.of(options)
        source = open_model(repository, options)
        overrides = _overrides(repository, options, source)
        write_settings(repository, options, overrides, folder)
        parts = _parts(source)
        size = sum(x.packed_bytes(part.source.precision) for part in parts for x in part.weights)
        needed = size * (rounding.growth if rounding else 1)
        if needed > (free := shutil.disk_usage(folder).free):
            raise ValueError(
                f"--output: the packed model takes {needed / 1e9:.2f} GB, and {output} has "
                f"{free / 1e9:.2f} GB free"
            )
        ops, writer = CpuOps(options.num_threads or resources.usable_cores()), TensorWriter(folder)
        replacements = rounding.start() if rounding else None
        with progress_bar("Packing", size, show=replacements is None) as advance:
            for part in parts:
                replaced = next(replacements) if replacements and part.is_layer else {}
                _write(part, replaced, ops, writer, advance)
        manifest = Manifest(
            source.config,
            checksum_of((folder / "config.json").read_bytes()),
            overrides,
            source.precision.dtype_name,
            source.precision.quantization,
            writer.files(),
            writer.tensors,
        )
        (folder / MANIFEST).write_bytes(manifest.encode())
        return sum(file.size for file in manifest.files.values())


def _overrides(repository: Repository, options: EngineOptions, source: ModelSource) -> Config:
    """Whether embeddings are tied may have been settled by comparing them."""
    earlier, stored = read_manifest(repository), stored_config(repository)
    kept = {key: stored.get(key, x) for key, x in earlier.overrides.items()} if earlier else {}
    tied = {"tie_word_embeddings": source.config.get("tie_word_embeddings", False)}
    grown = {"vocab_size": source.config["vocab_size"]} if repository.adapter else {}
    return kept | (options.hf_overrides or {}) | tied | grown


def _parts(source: ModelSource) -> list[Part]:
    model = source.declare()
    layers = [
        Part(f"layer-{index:03}.bin", source, scope.weights, is_layer=True)
        for index, scope in enumerate(model.scopes)
    ]
    taken = {model.embedding.shard, *(weight for part in layers for weight in part.weights)}
    ending = [weight for weight in model.weights(model.all_layers) if weight not in taken]
    parts = [*layers, Part("embedding.bin", source, [model.embedding.shard])]
    parts.append(Part("head.bin", source, ending))
    try:
        if found := stored_block_head(source, model) or stored_draft_layer(source, model):
            parts.append(Part("mtp.bin", found[0], found[1]))
    except ValueError as error:
        logger.warning("The checkpoint's drafter is left out: %s", error)
    return parts


@torch_on_one_thread()
def _write(
    part: Part, replaced: Mapping[str, Stored], ops: CpuOps, writer: TensorWriter, advance: Advance
) -> None:
    reader, precision = TensorReader(part.source.index), part.source.precision
    names = [name for weight in part.weights for name in weight.shapes()]
    reader.fetch(names)
    reader.expect(names)
    for weight in part.weights:
        rest, beside = weight.shapes(), {}
        # A weight's matrices lie end to end, so that one op can read them all in place.
        for name, matrix in weight.matrices(reader, ops, precision):
            writer.add(part.file, name, panels := ops.interleave(replaced.get(name, matrix)))
            for word, tensor in (("order", panels.order), ("gains", panels.gains)):
                if tensor is not None:
                    beside[name.removesuffix("weight") + word] = tensor
            del rest[name]
        small = {name: reader.read_any(name, shape) for name, shape in rest.items()}
        for name, tensor in (small | beside).items():
            writer.add(part.file, name, tensor)
        advance(weight.packed_bytes(precision))
    release_freed()
