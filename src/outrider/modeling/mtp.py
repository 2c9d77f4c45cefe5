"""The usual multi-token prediction head: one of the model's own blocks, fed by a projection."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.modeling.decoder import OUTPUT, Decoder, Layer
from outrider.modeling.draft_head import DraftHead
from outrider.ops.interface import Ops


class DraftLayer(Layer, Protocol):
    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Only writes the caches."""


class MtpNames(NamedTuple):
    """The defaults are DeepSeek's, which GGUF files use for every family."""

    token_norm: str = "enorm"
    state_norm: str = "hnorm"
    merge: str = "eh_proj"
    norm: str = "shared_head.norm"


DEEPSEEK_NAMES = MtpNames()


class Mtp(DraftHead):
    """Its states are normed: the target's after its final norm, and its own after its own."""

    def __init__(
        self,
        target: Decoder,
        prefix: str,
        rope: Rope,
        make_layer: Callable[[Rope, Scope], DraftLayer],
        names: MtpNames = DEEPSEEK_NAMES,
    ) -> None:
        width, epsilon = target.width, target.config.rms_norm_eps
        self.scope = scope = Scope(prefix)
        self.rope, self.input_widths = rope, {OUTPUT: target.streams * width, "state": width}
        self.embedding, self.output = target.embedding.whole, target.lm_head.whole
        self._target = target
        self._token_norm = scope.norm(names.token_norm, width, epsilon)
        self._state_norm = scope.norm(names.state_norm, width, epsilon)
        self._merge = scope.add(scope.matrix(2 * width, {names.merge: width}, "sensitive"))
        self._layer = make_layer(rope, scope)
        self._norm = scope.norm(names.norm, width, epsilon)
        # Copies of the target's
        scope.spare_prefixes += [f"{prefix}embed_tokens.", f"{prefix}shared_head.head."]

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        state = self._target.normed(ops, self._target.collapse(ops, batch.received[OUTPUT]))
        self._layer.store(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        x = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        state = self._norm(ops, x)
        return {"logits": self.output(ops, state), "state": state}

    def _input(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        both = ops.join((tokens, self._token_norm.norm), (state, self._state_norm.norm))
        return self._merge(ops, both)
