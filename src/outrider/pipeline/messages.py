"""What stages say to each other. Messages are typed MessagePack; nothing is pickled."""

from typing import Any

import msgspec
import torch

from outrider.batch import Bundle, Capacity
from outrider.models.head_source import HeadSource
from outrider.models.source import ModelSource
from outrider.options import EngineOptions
from outrider.sampling.grammar import Vocabulary
from outrider.spans import Step, StepResult

# Starting a stage, over a private socket to its parent


class StageSpec(msgspec.Struct):
    rank: int
    first_layer: int
    num_layers: int
    device: str
    threads: int
    source: ModelSource
    options: EngineOptions
    head: HeadSource | None = None  # on the last stage

    @property
    def weight_bytes(self) -> int:
        own = self.source.weight_bytes(self.layers)
        if self.head is None:
            return own
        return own + self.head.precision.bytes_of(self.head.declare(self.source).scope.weights)

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.num_layers)

    def __str__(self) -> str:
        return f"pipeline stage {self.rank} (layers {self.layers[0]} to {self.layers[-1]})"


class Progress(msgspec.Struct, tag=True):
    loaded_bytes: int


class Loaded(msgspec.Struct, tag=True):
    cache_bytes_per_token: float
    cache_budget: int
    cache_bytes_per_seat: int = 0


class Allocated(msgspec.Struct, tag=True):
    pass


class Connected(msgspec.Struct, tag=True):
    pass


class Alive(msgspec.Struct, tag=True):
    pass


class Failed(msgspec.Struct, tag=True):
    reason: str
    bad_input: bool


Report = Progress | Loaded | Allocated | Connected | Alive | Failed
HEARTBEAT_SECONDS = 2


class Start(msgspec.Struct):
    capacity: Capacity
    meeting_point: str
    vocabulary: Vocabulary | None = None  # for the last stage


# Running, around the ring of links


class _Handoff(msgspec.Struct, array_like=True):
    step: Step
    bundle: list[bytearray]


_encoder = msgspec.msgpack.Encoder()
_handoff_decoder = msgspec.msgpack.Decoder(_Handoff)
decode_result = msgspec.msgpack.Decoder(StepResult).decode


def encode(message: Any) -> bytearray:
    _encoder.encode_into(message, encoded := bytearray())
    return encoded


def encode_handoff(step: Step, bundle: Bundle, widths: dict[str, int]) -> bytearray:
    """Copies the bundle, unrounded, so that the stage can go on to its next step."""
    return encode((step, [bundle[name].cpu().numpy().data for name in widths]))


def decode_handoff(message: bytearray, widths: dict[str, int]) -> tuple[Step, Bundle]:
    handoff = _handoff_decoder.decode(message)
    return handoff.step, {
        name: torch.frombuffer(data, dtype=torch.float32).view(-1, width)
        for (name, width), data in zip(widths.items(), handoff.bundle, strict=True)
    }
