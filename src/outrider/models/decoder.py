"""The loop that every family shares: embed, run some layers, and score the vocabulary."""

from collections.abc import Callable
from typing import Protocol

import msgspec
from torch import Tensor

from outrider.backends.base import Backend
from outrider.batch import Batch, Bundle
from outrider.cache.declarations import PagedCache
from outrider.layers.rope import Rope
from outrider.layers.weights import Linear, RMSNorm, Scope, Weight
from outrider.validation import Positive

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def tap_name(layer: int) -> str:
    return f"input of layer {layer}"


class DecoderConfig(msgspec.Struct, kw_only=True):
    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Positive
    max_position_embeddings: Positive
    rms_norm_eps: float
    tie_word_embeddings: bool


class Layer(Protocol):
    def __call__(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor: ...


class Decoder:
    """A whole model, as declarations. A stage loads and runs one range of its layers."""

    def __init__(
        self, config: DecoderConfig, rope: Rope, make_layer: Callable[[Scope, int], Layer]
    ) -> None:
        self.vocab_size, self.width = config.vocab_size, config.hidden_size
        self.rope = rope
        self.taps: list[int] = []  # layers whose inputs travel on to the last stage
        self.lends_embedding = False  # to a drafter on the last stage
        self.all_layers = range(config.num_hidden_layers)
        self._scopes = [Scope(f"model.layers.{index}.") for index in self.all_layers]
        self._layers = [make_layer(scope, index) for index, scope in enumerate(self._scopes)]
        # At 4 bits these two would cost more accuracy than any other matrix.
        self.embedding = Linear({EMBEDDING: self.vocab_size}, self.width, min_bits=8)
        untied = Linear({HEAD: self.vocab_size}, self.width, min_bits=8)
        self.head = self.embedding if config.tie_word_embeddings else untied
        self.norm = RMSNorm("model.norm", self.width, config.rms_norm_eps)

    def is_last(self, layers: range) -> bool:
        return layers.stop == self.all_layers.stop

    def weights(self, layers: range) -> list[Weight]:
        """The largest come first, so that their temporaries come and go while memory is empty."""
        embeds = layers.start == 0 or (self.lends_embedding and self.is_last(layers))
        ends: list[Weight] = [self.embedding] if embeds else []
        if self.is_last(layers):
            ends += [self.head, self.norm]
        return [*dict.fromkeys(ends), *(w for index in layers for w in self.layer_weights(index))]

    def layer_weights(self, index: int) -> list[Weight]:
        return self._scopes[index].weights

    def caches(self, layers: range) -> list[PagedCache]:
        return [cache for index in layers for cache in self._scopes[index].caches]

    def bundle_widths(self, cut: int) -> dict[str, int]:
        """What crosses the cut before layer `cut`, for sender and receiver alike.

        A tap on the cut itself is the hidden state that crosses anyway, so the receiver takes it.
        """
        taps = [tap_name(tap) for tap in self.taps if tap < cut]
        return dict.fromkeys(["hidden", *taps], self.width) if cut > 0 else {}

    def forward(self, ops: Backend, layers: range, batch: Batch) -> Bundle:
        """The bundle for the next stage; from the last one, the taps and the outputs' logits."""
        taps = dict(batch.received)
        x = taps.pop("hidden") if layers.start else ops.embed(batch.tokens, self.embedding.matrix)
        for index in layers:
            if index in self.taps:
                taps[tap_name(index)] = x
            x = self._layers[index](ops, x, batch)
        if not self.is_last(layers):
            return taps | {"hidden": x}
        if layers.stop in self.taps:
            taps[tap_name(layers.stop)] = x
        outputs = ops.take_rows(x, batch.output_rows)
        return taps | {"logits": ops.linear(outputs, self.head.matrix, self.norm.norm)}
