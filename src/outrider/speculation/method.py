"""What a way of drafting provides. methods.py lists them; docs/extending.md walks through one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import msgspec

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Span
from outrider.kv_transfer.draft_store import DraftStore
from outrider.kv_transfer.identity import Fingerprints
from outrider.layers.weights import Weight
from outrider.loading.repository import Repository
from outrider.modeling.decoder import NO_EXPORTS, Decoder, Exports
from outrider.runner.runner import Runner
from outrider.runner.source import ModelSource
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Samples
from outrider.speculation.drafter import Drafter


class Target(NamedTuple):
    """The model to draft for."""

    source: ModelSource
    model: Decoder
    options: EngineOptions
    will_run: bool = True  # if it is only being sized up, nothing is downloaded but configs
    check_tokenizer: Callable[[Repository], None] = lambda repository: None


class DraftWorker(ABC):
    """A drafter's weights and caches on its stage. Its caches have the target's block ids."""

    runner: Runner
    borrowed: Sequence[Weight] = ()  # of the target's
    reads_from: int | None = None  # the first of the target's layers whose cache it reads

    @property
    @abstractmethod
    def bytes_read(self) -> int:
        """For each step of the target, typically."""

    @abstractmethod
    def fingerprints(self) -> Fingerprints:
        """Of all that decides the bits in its caches, for a KV store."""

    @abstractmethod
    def allocate(self, capacity: Capacity, grammars: Grammars | None) -> None: ...

    def follow(
        self, spans: list[Span], samples: Samples, exports: Intermediates
    ) -> list[tuple[int, float]]:
        """On the last stage: takes in a step, and adds drafts to its results. Returns the
        requests and the seconds of each round."""
        return []


class DraftMethod(msgspec.Struct, frozen=True, tag_field="method"):
    """A drafter that has been found and checked, in a form that can be sent to a stage."""

    # A drafter on the last stage follows every step, and can use the target's hidden states. Any
    # other is on the first stage, and runs only when the scheduler asks.
    on_last_stage: ClassVar[bool] = False
    lookahead: ClassVar[int] = 0  # tokens after a position that its cache row depends on

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        return cls()

    @property
    def exports(self) -> Exports:
        return NO_EXPORTS

    @property
    def block_rows(self) -> int:
        """The cache rows that drafting takes, if that is the same for any number of drafts."""
        return 0

    def most_drafts(self, config: SpeculativeConfig) -> int:
        return config.num_speculative_tokens

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker | None:
        return None

    def drafter(
        self, config: SpeculativeConfig, worker: DraftWorker | None, store: DraftStore | None
    ) -> Drafter | None:
        """What the scheduler asks for drafts. Only a drafter on the first stage, in the
        scheduler's own process, is given its `worker` and its `store`."""
        return None

    def store_id(self, target: bytes, own: Fingerprints, capacity: Capacity) -> bytes | None:
        """What the keys of its entries in a KV store start from, if it has any."""
        return None

    def on_this_machine(self, model: str) -> Self:
        """On another node than node 0: `model` is where that node finds the drafter's files."""
        return self
