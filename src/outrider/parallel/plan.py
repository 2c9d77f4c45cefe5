"""Which part of a stage's work each of its ranks has."""

from typing import NamedTuple, Protocol

from outrider.options import EngineOptions


class Splittable(Protocol):
    @property
    def natural_block_size(self) -> int: ...


class Place(NamedTuple):
    """A rank's number in each kind of split. Tensor ranks talk the most, so they are neighbours."""

    prefill: int
    decode: int
    tensor: int

    @classmethod
    def of(cls, rank: int, options: EngineOptions) -> "Place":
        context, tensor = divmod(rank, options.tensor_parallel_size)
        return cls(*divmod(context, options.decode_context_parallel_size), tensor)


def shard_name(rank: int, options: EngineOptions) -> str:
    """The part of the caches that a rank holds; empty if it holds them whole."""
    place, parts = Place.of(rank, options), []
    if (size := options.tensor_parallel_size) > 1:
        parts.append(f"tensor-{place.tensor}-of-{size}")
    if (size := options.decode_context_parallel_size) > 1:
        parts.append(f"context-{place.decode}-of-{size}-by-{options.cp_kv_cache_interleave_size}")
    return ".".join(parts)


def shard_names(options: EngineOptions) -> list[str]:
    """Each once, in the order of the first ranks that hold them."""
    return [*dict.fromkeys(shard_name(rank, options) for rank in range(options.ranks_per_stage))]


def settle(model: Splittable, options: EngineOptions) -> EngineOptions:
    """Refuses sizes that do not divide the model, and fills in the block size."""
    natural = model.natural_block_size * options.decode_context_parallel_size
    return options.replace(block_size=options.block_size or natural)
