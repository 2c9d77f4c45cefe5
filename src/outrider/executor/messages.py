"""What stages say to each other. Messages are typed MessagePack; nothing is pickled."""

from typing import Any, Self

import msgspec
import torch
from msgspec.structs import replace

from outrider.config.nodes import node_of
from outrider.config.options import EngineOptions
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Step, StepResult
from outrider.loading.index import Index
from outrider.models.part import Part
from outrider.runner.source import ModelSource
from outrider.sampling.grammar import Vocabulary
from outrider.speculation.mtp import HeadSource


class RankSpec(msgspec.Struct):
    """What one process runs. With tensor or context parallelism a stage has several members."""

    rank: int  # in the pipeline
    first_layer: int
    num_layers: int
    device: str
    threads: int
    source: ModelSource
    options: EngineOptions
    head: HeadSource | None = None  # on the last stage
    member: int = 0  # the first talks to other stages, samples and drafts
    direct_links: tuple[bool, bool] = (False, False)  # whether bundles come, and go, card to card
    directory: str = "."  # that its node began in, which relative paths mean

    @property
    def id(self) -> tuple[int, int]:
        return self.rank, self.member

    @property
    def node(self) -> int:
        return node_of(self.options, self.rank)

    @property
    def weight_bytes(self) -> int:
        model, head = Part.planned(self.source, self.options, self.member).model, self.head
        # First, as a head may borrow from the model.
        drafting = (
            head.precision.bytes_of(head.declare(self.source, model).scope.weights) if head else 0
        )
        return drafting + self.source.precision.bytes_of(model.weights(self.layers))

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.num_layers)

    def __str__(self) -> str:
        name = f"pipeline stage {self.rank} (layers {self.layers[0]} to {self.layers[-1]})"
        name = f"rank {self.member} of {name}" if self.options.ranks_per_stage > 1 else name
        return f"{name} on node {self.node}" if self.options.num_nodes > 1 else name


# Orders, from node 0 to each host, and from a host to its ranks


class Assign(msgspec.Struct, tag=True):
    """The index of a large model takes tens of megabytes, so it comes once for all the ranks."""

    bare_specs: list[RankSpec]
    index: Index | None

    @classmethod
    def of(cls, specs: list[RankSpec]) -> Self:
        return cls([_with_index(spec, None) for spec in specs], specs[0].source.index)

    @property
    def specs(self) -> list[RankSpec]:
        return [_with_index(spec, self.index) for spec in self.bare_specs]


def _with_index(spec: RankSpec, index: Index | None) -> RankSpec:
    return replace(spec, source=replace(spec.source, index=index))


class StoreKeys(msgspec.Struct):
    models: list[bytes]  # the target's id in the store, and its head's
    fingerprints: dict[str, bytes]  # that they were made from


class Start(msgspec.Struct, tag=True):
    """Drop all connections and make new ones. Each loss of a rank begins a new epoch."""

    epoch: int
    capacity: Capacity
    vocabulary: Vocabulary | None  # for the last stage
    addresses: list[str]  # of the nodes
    key: bytes  # a nonce on the network; each host signs it with the secret
    folder: str = ""  # where one host's ranks meet
    store_keys: StoreKeys | None = None
    file_digests: set[str] = set()  # of the weights that the ranks first loaded


class Goodbye(msgspec.Struct, tag=True):
    error: str | None


Order = Assign | Start | Goodbye

# Reports, on the way back


class Progress(msgspec.Struct, tag=True):
    loaded_bytes: int


class Loaded(msgspec.Struct, tag=True):
    cache_bytes_per_token: float
    cache_budget: int
    cache_bytes_per_slot: int = 0
    fingerprints: dict[str, bytes] = {}  # only for a store
    head_fingerprint: bytes = b""
    file_digests: set[str] = set()


class Connected(msgspec.Struct, tag=True):
    epoch: int


class Disconnected(msgspec.Struct, tag=True):
    epoch: int
    reason: str


class Alive(msgspec.Struct, tag=True):
    pass


class Failed(msgspec.Struct, tag=True):
    """The rank's process has ended."""

    reason: str
    bad_input: bool = False


Report = Progress | Loaded | Connected | Disconnected | Alive | Failed


class Status(msgspec.Struct):
    sender: tuple[int, int]  # a spec's `id`
    report: Report


MAX_ORDER_BYTES = 1 << 28  # an index of a million tensors fits
MAX_STATUS_BYTES = 1 << 24
MAX_STEP_BYTES = 1 << 28  # besides the bundle

# Running, around the ring of links


class _Handoff(msgspec.Struct, array_like=True):
    step: Step
    tensors: list[bytearray]


_encoder = msgspec.msgpack.Encoder()
_handoff_decoder = msgspec.msgpack.Decoder(_Handoff)
decode_result = msgspec.msgpack.Decoder(StepResult).decode


def encode(message: Any) -> bytearray:
    _encoder.encode_into(message, encoded := bytearray())
    return encoded


def encode_handoff(step: Step, tensors: Intermediates, widths: dict[str, int]) -> bytearray:
    """Copies the bundle, unrounded, so that the stage can go on to its next step."""
    return encode((step, [tensors[name].cpu().numpy().data for name in widths if step.spans]))


def decode_handoff(message: bytearray, widths: dict[str, int]) -> tuple[Step, Intermediates]:
    handoff = _handoff_decoder.decode(message)
    if not handoff.step.spans:
        return handoff.step, {}
    return handoff.step, {
        name: _rows(data, handoff.step.num_tokens, width)
        for (name, width), data in zip(widths.items(), handoff.tensors, strict=True)
    }


def _rows(data: bytearray, count: int, width: int) -> torch.Tensor:
    if len(data) != count * width * torch.float32.itemsize:
        raise ValueError("its bundle does not match its step")
    return torch.frombuffer(data, dtype=torch.float32).view(count, width)
