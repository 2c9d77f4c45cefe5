"""Which part of a stage's work each of its ranks has."""

from typing import NamedTuple, Protocol

from outrider.cache.kinds import AnyCache
from outrider.config.options import EngineOptions
from outrider.distributed.decode_context import choose_block_size
from outrider.distributed.group import Group
from outrider.layers.share import Heads


class Model(Protocol):
    all_layers: range

    @property
    def heads(self) -> set[Heads]: ...

    def caches(self, layers: range) -> list[AnyCache]: ...


class Place(NamedTuple):
    """A rank's number in each kind of split. Tensor ranks talk the most, so they are neighbours."""

    prefill: int
    decode: int
    tensor: int

    @classmethod
    def of(cls, rank: int, options: EngineOptions) -> "Place":
        context, tensor = divmod(rank, options.tensor_parallel_size)
        return cls(*divmod(context, options.decode_context_parallel_size), tensor)


class Peers(NamedTuple):
    """The ranks whose places differ from a rank's in one kind of split alone."""

    prefill: Group
    decode: Group
    tensor: Group

    @classmethod
    def of(cls, group: Group, options: EngineOptions) -> "Peers":
        places = [Place.of(rank, options) for rank in range(group.size)]

        def along(kind: str) -> Group:
            levelled = [place._replace(**{kind: 0}) for place in places]
            own = levelled[group.rank]
            return group.subgroup(rank for rank, each in enumerate(levelled) if each == own)

        return cls(*map(along, cls._fields))

    @property
    def leads_to_rank_0(self) -> bool:
        """Whether the stage's rank 0 is among the `prefill` peers."""
        return self.tensor.rank == self.decode.rank == 0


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


def settle(model: Model, options: EngineOptions) -> EngineOptions:
    """Refuses sizes that do not divide the model, and fills in the block size."""
    _check_heads(model.heads, options.tensor_parallel_size)
    context = (options.decode_context_parallel_size, options.cp_kv_cache_interleave_size)
    block_size = choose_block_size(model.caches(model.all_layers), *context, options.block_size)
    return options.replace(block_size=block_size)


def _check_heads(layers: set[Heads], size: int) -> None:
    if misfit := next((heads for heads in layers if not heads.divide_among(size)), None):
        sizes = range(1, misfit.total + 1)
        fitting = [str(each) for each in sizes if all(x.divide_among(each) for x in layers)]
        grouped = f" in {misfit.groups} groups" if 1 < misfit.groups < misfit.total else ""
        raise ValueError(
            f"tensor_parallel_size {size} does not divide the model's {misfit.total} attention "
            f"heads{grouped}; use one of {', '.join(fitting)}"
        )
