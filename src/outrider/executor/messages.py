"""What stages say to each other. Messages are typed MessagePack; nothing is pickled."""

from typing import Any

import msgspec
import torch

from outrider.cache.kinds import Footprint
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Step, StepResult
from outrider.executor.plan import Plan
from outrider.kv_transfer.identity import Fingerprints
from outrider.kv_transfer.worker import StoreKeys
from outrider.sampling.grammar import Vocabulary


class RankSpec(msgspec.Struct):
    """Where one process runs. With tensor or context parallelism, a stage has several."""

    stage: int
    rank: int  # in the stage; the first talks to other stages, samples and drafts
    node: int
    device: str
    threads: int
    name: str  # for messages
    direct_links: tuple[bool, bool] = (False, False)  # whether tensors come, and go, card to card
    seat: tuple[int, int] = (0, 1)  # its number among its machine's ranks, and how many they are

    @property
    def id(self) -> tuple[int, int]:
        return self.stage, self.rank

    def __str__(self) -> str:
        return self.name


# Orders, from node 0 to each host, and from a host to its ranks


class Assign(msgspec.Struct, tag=True):
    """The plan of a large model takes tens of megabytes, so it comes once for all the ranks."""

    plan: Plan
    specs: list[RankSpec]
    directory: str = "."  # the node's working directory at start-up, for relative paths


class Start(msgspec.Struct, tag=True):
    """Drop all connections and make new ones. Each loss of a rank begins a new incarnation."""

    capacity: Capacity
    vocabulary: Vocabulary | None  # for the last stage
    store_keys: StoreKeys | None
    file_digests: set[str]  # of the weights that the ranks first loaded
    incarnation: int = 0
    addresses: list[str] = []  # of the nodes
    key: bytes = b""  # a nonce on the network; each host signs it with the secret
    folder: str = ""  # where one host's ranks meet


class Goodbye(msgspec.Struct, tag=True):
    error: str | None


Order = Assign | Start | Goodbye

# Reports, on the way back


class Loading(msgspec.Struct, tag=True):
    loaded_bytes: int


class Loaded(msgspec.Struct, tag=True):
    footprint: Footprint  # with its backend's padding
    cache_budget: int
    fingerprints: Fingerprints = {}  # these two only for a store
    draft_fingerprints: Fingerprints = {}
    file_digests: set[str] = set()
    overstated_by: int = 0  # the system counts weights that stay in their file's pages as free


class Connected(msgspec.Struct, tag=True):
    incarnation: int


class Disconnected(msgspec.Struct, tag=True):
    incarnation: int
    reason: str


class Alive(msgspec.Struct, tag=True):
    pass


class Failed(msgspec.Struct, tag=True):
    """The rank's process has ended."""

    reason: str
    bad_input: bool = False


Report = Loading | Loaded | Connected | Disconnected | Alive | Failed


class Status(msgspec.Struct):
    sender: tuple[int, int]  # a spec's `id`
    report: Report


MAX_ORDER_BYTES = 1 << 28  # an index of a million tensors fits
MAX_STATUS_BYTES = 1 << 24
MAX_STEP_BYTES = 1 << 28  # besides the intermediate tensors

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
    """Copies the tensors, unrounded, so that the stage can go on to its next step."""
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
        raise ValueError("its tensors do not match its step")
    return torch.frombuffer(data, dtype=torch.float32).view(count, width)
