"""What heads have in common: a few layers that draft from their target's hidden states.

In EAGLE-3 and MTP, row i pairs a state for position i with token i + 1, and predicts token i + 2.
For accepted tokens the state comes from the target; further along a chain it is the head's own last
output.
"""

from abc import ABC, abstractmethod

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import Linear, Weight
from outrider.ops.interface import Ops


class DraftHead(ABC):
    scope: Scope  # its own weights and caches
    rope: Rope
    input_widths: dict[str, int]  # the target's exports, and its own "state"
    embedding: Linear  # these two may be the target's
    output: Linear
    logit_scale = 1.0
    # If it reads the target's caches instead of its own: the first layer that it reads. All its
    # drafts then have one position.
    reads_from: int | None = None

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope]

    @property
    def borrowed(self) -> list[Weight]:
        """The target's weights that it needs."""
        return [each for each in (self.embedding, self.output) if each not in self.scope.weights]

    @property
    def weights_read(self) -> list[Weight]:
        """What one draft streams from memory."""
        own = [each for each in self.scope.weights if each not in (self.embedding, self.output)]
        return [*own, self.output]

    @abstractmethod
    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        """Writes the cache rows for the target's exports, and returns their "state". It computes
        no more than that takes, so that an idle head costs next to nothing."""

    @abstractmethod
    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        """From a "state" and a token, the "logits" and the next "state"."""
