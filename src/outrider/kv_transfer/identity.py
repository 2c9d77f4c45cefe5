"""Digests of everything that decides the bits in a stage's caches. All that goes into them is part
of the stored format, which tests/released pins."""

from collections.abc import Iterable

import torch

from outrider.core.batch import Capacity
from outrider.kv_transfer.config_key import config_key
from outrider.kv_transfer.digests import WeightDigests
from outrider.kv_transfer.entries import FORMAT_VERSION, digest
from outrider.layers.weights import Experts, Weight
from outrider.modeling.decoder import Decoder
from outrider.ops.cpu.instruction_sets import stored_name
from outrider.runner.runner import ModelRunner, Runner
from outrider.runner.source import ModelSource

# By layer, and by name for the weights outside the layers. However a model is cut into stages,
# theirs add up to the same.
Fingerprints = dict[str, bytes]

# How the format spells these backends. Any other goes by its name.
BACKENDS = {
    "reference": "SparseReferenceBackend",
    "cpu": "SparseCpuBackend",
    "cuda": "SparseCudaBackend",
}


def layer_fingerprints(runner: ModelRunner) -> Fingerprints:
    model, weights = runner.model, WeightDigests(runner.source.index)
    inside = {index: _names(model.scopes[index].weights) for index in runner.layers}
    outside = _names(model.weights(runner.layers)).difference(*inside.values())
    return {name: weights.of([name]) for name in outside} | {
        str(index): digest(
            weights.of(names), _arithmetic(runner) + _placement(model.scopes[index].weights)
        )
        for index, names in inside.items()
    }


def head_fingerprint(runner: Runner, settings: object) -> bytes:
    own = WeightDigests(runner.source.index).of(_names(runner.weights))
    return digest(own, settings, _arithmetic(runner))


def model_id(
    source: ModelSource,
    model: Decoder,
    fingerprints: Fingerprints,
    capacity: Capacity,
    shards: list[str],
) -> bytes:
    """What the keys of a model's entries start from."""
    return digest(
        FORMAT_VERSION,
        config_key(source.config),
        source.config.get("quantization_config"),
        fingerprints,
        capacity.block_size,
        [capacity.context > rope.default_context for rope in model.ropes],  # LongRoPE's switch
        shards,
    )


def _names(weights: Iterable[Weight]) -> set[str]:
    return {name for weight in weights for name in weight.shapes()}


def _placement(weights: list[Weight]) -> list[str | None]:
    """Experts round differently when they are on the host, or whole on each rank."""
    experts = [each for each in weights if isinstance(each, Experts)]
    ways = {
        "on the host": any(each.is_on_host for each in experts),
        "whole": any(each.own is not None for each in experts),
    }
    return [way for way, holds in ways.items() if holds]


def _arithmetic(runner: Runner) -> list[str | None]:
    device, precision = runner.ops.device, runner.source.precision
    is_cpu = device.type == "cpu"
    return [
        BACKENDS.get(runner.ops.name, runner.ops.name),
        stored_name() if is_cpu else torch.get_device_module(device).get_device_name(device),
        precision.dtype_name,
        precision.quantization,
        str(runner.format.dtype),
    ]
