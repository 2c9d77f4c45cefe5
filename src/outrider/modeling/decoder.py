"""The loop that every family shares: embed, run some layers, and score the vocabulary."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import msgspec
from torch import Tensor

from outrider.cache.kinds import AnyCache
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.share import WHOLE, Heads, Share
from outrider.layers.weights import Linear, Weight
from outrider.validation import Positive

OUTPUT = "output of the last layer"

AroundLayer = Callable[[int], AbstractContextManager[object]]


def aux_name(layer: int) -> str:
    return f"input of layer {layer}"


class DecoderConfig(msgspec.Struct, kw_only=True):
    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Positive
    max_position_embeddings: Positive
    rms_norm_eps: float
    tie_word_embeddings: bool

    def declare(self) -> "Decoder":
        raise NotImplementedError

    def canonical_name(self, stored: str) -> str:
        """For a family whose tensors go by several names."""
        return stored


class Layer(Protocol):
    def __call__(self, ops: Any, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        """`carried` holds what earlier layers left for later ones, besides `x`."""


class Decoder:
    """A whole model, as declarations. A stage loads and runs one range of its layers."""

    prefix, embedding_name, head_name = "model.", "model.embed_tokens", "lm_head"
    streams = 1  # of the residual
    routes_by_token = False

    def __init__(
        self, config: DecoderConfig, ropes: list[Rope], make_layer: Callable[[Scope, int], Layer]
    ) -> None:
        self.vocab_size, self.width = config.vocab_size, config.hidden_size
        self.ropes = ropes
        self.all_layers = range(config.num_hidden_layers)
        # What a drafter on the last stage needs there
        self.taps: list[int] = []
        self.lends_embedding = False
        self.lends_output = False
        self._lent: list[Linear] = []

        self._scopes = [Scope(f"{self.prefix}layers.{index}.") for index in self.all_layers]
        self._layers = [make_layer(scope, index) for index, scope in enumerate(self._scopes)]
        self.embedding = Linear(
            {self.embedding_name: self.vocab_size}, self.width, role="sensitive"
        )
        untied = Linear({self.head_name: self.vocab_size}, self.width, role="sensitive")
        self.head = self.embedding if config.tie_word_embeddings else untied
        self._share, self._own_embedding, self._own_head = WHOLE, self.embedding, self.head
        self._ending = Scope(self.prefix)
        self.norm = self._ending.norm("norm", self.width, config.rms_norm_eps)

    @property
    def rope(self) -> Rope:
        """The one that sets the context length."""
        return self.ropes[0]

    @property
    def spare_prefixes(self) -> list[str]:
        return [prefix for scope in self._scopes for prefix in scope.spare_prefixes]

    @property
    def heads(self) -> set[Heads]:
        return {part.heads for scope in self._scopes for part in scope.divisible if part.heads}

    def divide(self, share: Share, vocabulary: range) -> None:
        """Keeps one tensor rank's part. `embedding` and `head` go on declaring whole matrices."""
        self._share = share
        for scope in self._scopes:
            for part in scope.divisible:
                part.divide(share)
        own = {whole: replace(whole) for whole in (self.embedding, self.head)}
        for each in own.values():
            share.keep_rows(each, vocabulary)
        self._own_embedding, self._own_head = own[self.embedding], own[self.head]
        self.lends_embedding = False  # only the rank whose drafter asks for it does

    def lend(self, whole: Linear) -> Linear:
        """The last stage will load `embedding` or `head`, even if it runs only a part of it."""
        self._lent.append(whole)
        return whole

    def is_last(self, layers: range) -> bool:
        return layers.stop == self.all_layers.stop

    def weights(self, layers: range) -> list[Weight]:
        """The largest come first, so that their temporaries come and go while memory is empty."""
        embeds = layers.start == 0 or (self.lends_embedding and self.is_last(layers))
        ends: list[Weight] = [self._own_embedding] if embeds else []
        if self.is_last(layers):
            ends += [*self._lent, self._own_head, *self._ending.weights]
        return [*dict.fromkeys(ends), *(w for index in layers for w in self.layer_weights(index))]

    def layer_weights(self, index: int) -> list[Weight]:
        return self._scopes[index].weights

    def caches(self, layers: range) -> list[AnyCache]:
        return [cache for index in layers for cache in self._scopes[index].caches]

    def intermediate_widths(self, cut: int) -> dict[str, int]:
        """What crosses the cut before layer `cut`, for sender and receiver alike.

        A tap on the cut itself is the hidden state that crosses anyway, so the receiver takes it.
        """
        if cut == 0:
            return {}
        widths = {"hidden": self.streams * self.width}
        widths |= {aux_name(tap): self.width for tap in self.taps if tap < cut}
        for scope in reversed(self._scopes[cut:]):  # the first layer to mention a value decides
            widths |= scope.carried
        return {name: width for name, width in widths.items() if width}

    def forward(
        self,
        ops: Any,
        layers: range,
        batch: Batch,
        embedded: Tensor | None = None,
        around_layer: AroundLayer = nullcontext,
    ) -> Intermediates:
        """The bundle for the next stage; from the last one, the logits and what a drafter needs."""
        tensors, share = dict(batch.received), self._share
        if layers.start:
            x = share.own_rows(ops, tensors.pop("hidden"))
        else:
            x = self.embed(ops, batch) if embedded is None else embedded
            x = self.spread(ops, share.own_rows(ops, x))
        for index in layers:
            if index in self.taps:
                tensors[aux_name(index)] = share.all_rows(ops, self.tap(ops, x))
            with around_layer(index):
                x = self._layers[index](ops, x, batch, tensors)
        x = share.all_rows(ops, x)
        if not self.is_last(layers):
            tensors["hidden"] = x
            return {name: tensors[name] for name in self.intermediate_widths(layers.stop)}
        if layers.stop in self.taps:
            tensors[aux_name(layers.stop)] = self.tap(ops, x)
        lent = (
            {OUTPUT: x}
            if self.lends_output
            else {aux_name(b): tensors[aux_name(b)] for b in self.taps}
        )
        outputs = self.collapse(ops, ops.take_rows(x, batch.output_rows))
        return lent | {"logits": ops.linear(outputs, self._own_head.matrix, self.norm.norm)}

    def embed(self, ops: Any, batch: Batch) -> Tensor:
        return self._share.embed(ops, batch.tokens, self._own_embedding.matrix)

    # Between one hidden state and the residual's streams. With one stream there is nothing to do.

    def spread(self, ops: Any, x: Tensor) -> Tensor:
        return x

    def tap(self, ops: Any, x: Tensor) -> Tensor:
        return x

    def collapse(self, ops: Any, x: Tensor) -> Tensor:
        return x
