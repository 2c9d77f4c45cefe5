"""Digests of everything that decides the bits in a stage's caches."""

from collections.abc import Iterable

import torch
from msgspec.structs import asdict

from outrider.core.batch import Capacity
from outrider.kv_transfer.digests import WeightDigests
from outrider.kv_transfer.entries import FORMAT_VERSION, digest
from outrider.layers.weights import Precision, Weight
from outrider.modeling.decoder import Decoder
from outrider.models import family_config
from outrider.ops.cpu.backend import instruction_set
from outrider.runner.runner import BaseRunner, Runner
from outrider.runner.source import ModelSource
from outrider.speculation.head import HeadDrafter
from outrider.speculation.mtp import HeadSource

# By layer, and by name for the weights outside the layers. However a model is cut into stages,
# theirs add up to the same.
Fingerprints = dict[str, bytes]


def layer_fingerprints(source: ModelSource, runner: Runner) -> Fingerprints:
    model, weights = source.declare(), WeightDigests(source.index)  # the runner's may be sharded
    arithmetic, layers = _arithmetic(runner, source.precision), runner.layers
    inside = {index: _names(model.layer_weights(index)) for index in layers}
    outside = _names(model.weights(layers)).difference(*inside.values())
    return {name: weights.of([name]) for name in outside} | {
        str(index): digest(weights.of(names), arithmetic) for index, names in inside.items()
    }


def head_fingerprint(source: HeadSource, runner: HeadDrafter) -> bytes:
    own = WeightDigests(source.index).of(_names(runner.head.scope.weights))
    config = source.eagle3 and asdict(source.eagle3) | {"layer": family_config(source.eagle3.layer)}
    return digest(own, config, _arithmetic(runner, source.precision))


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
        family_config(source.config),
        source.config.get("quantization_config"),
        fingerprints,
        capacity.block_size,
        [capacity.context > rope.default_context for rope in model.ropes],  # LongRoPE's switch
        shards,
    )


def _names(weights: Iterable[Weight]) -> set[str]:
    return {name for weight in weights for name in weight.shapes()}


def _arithmetic(runner: BaseRunner, precision: Precision) -> list[str | None]:
    device = runner.ops.device
    is_cpu = device.type == "cpu"
    return [
        type(runner.ops).__name__,
        instruction_set() if is_cpu else torch.get_device_module(device).get_device_name(device),
        precision.dtype_name,
        precision.quantization,
        str(runner.storage.dtype),
    ]
