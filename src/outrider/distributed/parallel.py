"""Which part of a stage's work each of its ranks has."""

from typing import NamedTuple

from outrider.config.options import EngineOptions
from outrider.distributed.group import Group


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
    """A rank's groups: its whole stage, and those who differ from it in one kind of split."""

    stage: Group
    prefill: Group
    decode: Group
    tensor: Group
    interleave: int = 1  # tokens in a row that go to one `decode` rank
    whole_experts: bool = False  # tensor ranks divide the routed experts, and not each of them

    @classmethod
    def of(cls, group: Group, options: EngineOptions) -> "Peers":
        places = [Place.of(rank, options) for rank in range(group.size)]

        def along(kind: str) -> Group:
            levelled = [place._replace(**{kind: 0}) for place in places]
            own = levelled[group.rank]
            return group.subgroup(rank for rank, each in enumerate(levelled) if each == own)

        prefill, decode, tensor = map(along, Place._fields)
        whole_experts = options.enable_expert_parallel and tensor.size > 1
        return cls(
            group, prefill, decode, tensor, options.cp_kv_cache_interleave_size, whole_experts
        )

    @property
    def cache_shard(self) -> str:
        """Names the part of the caches that the rank holds, in a KV store. Empty for the whole."""
        tensor, decode, parts = self.tensor, self.decode, []
        if tensor.size > 1:
            parts.append(f"tensor-{tensor.rank}-of-{tensor.size}")
        if decode.size > 1:
            parts.append(f"context-{decode.rank}-of-{decode.size}-by-{self.interleave}")
        return ".".join(parts)


_alone = Group(0, 1, "cpu")
NO_PEERS = Peers(_alone, _alone, _alone, _alone)
