"""One rank's part of a model, as declarations."""

from outrider.config.options import EngineOptions
from outrider.distributed.decode_context import shard_caches
from outrider.distributed.group import Group
from outrider.distributed.parallel import Peers
from outrider.distributed.tensor import TensorShare
from outrider.runner.source import ModelSource


class Part:
    def __init__(self, source: ModelSource, options: EngineOptions, group: Group) -> None:
        self.model, self.peers = source.declare(), Peers.of(group, options)
        caches, (_, decode, tensor) = self.model.caches(self.model.all_layers), self.peers
        self.share = TensorShare(tensor, self.model.vocab_size, caches) if tensor.size > 1 else None
        if self.share:
            self.model.divide(self.share, self.share.vocabulary)
        shard_caches(caches, decode.rank, decode.size, options.cp_kv_cache_interleave_size)

    @classmethod
    def planned(cls, source: ModelSource, options: EngineOptions, rank: int = 0) -> "Part":
        """For its sizes alone."""
        return cls(source, options, Group(rank, options.ranks_per_stage, "cpu"))
