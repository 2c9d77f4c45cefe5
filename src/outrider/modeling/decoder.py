"""The loop that every family shares: embed, run some layers, and score the vocabulary."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from torch import Tensor

from outrider.cache.kinds import Cache
from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.vocabulary import VocabularyMatrix
from outrider.layers.weights import Weight
from outrider.modeling.family import Family
from outrider.ops.interface import Ops

OUTPUT = "output of the last layer"

AroundLayer = Callable[[int], AbstractContextManager[object]]


def aux_name(layer: int) -> str:
    return f"input of layer {layer}"


class Exports(NamedTuple):
    """The hidden states that the last stage returns beside the logits, for a drafter."""

    aux_layers: tuple[int, ...] = ()  # their inputs
    output: bool = False


NO_EXPORTS = Exports()


class Layer(Protocol):
    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        """`carried` holds what earlier layers left for later ones, besides `x`."""


class Decoder:
    """One rank's part of a whole model, as declarations. A stage runs a range of its layers."""

    prefix, embedding_name, head_name = "model.", "model.embed_tokens", "lm_head"
    streams = 1  # of the residual
    ends_with_norm = True
    routes_by_token = False
    embedding_scale = logit_scale = 1.0
    logit_cap: float | None = None
    # What is part of the embedding, and so is not done to a prompt that comes as embeddings
    after_lookup: Callable[[Ops, Tensor], Tensor] | None = None

    def __init__(
        self,
        config: Family,
        scope: Scope,
        ropes: list[Rope],
        make_layer: Callable[[Scope, int], Layer],
    ) -> None:
        self.config, self.peers, self.ropes = config, scope.peers, ropes
        self.vocab_size, self.width = sizes = config.vocab_size, config.hidden_size
        self.all_layers = range(config.num_hidden_layers)
        self.last_cut = self.all_layers[-1]  # the layers from here on have to share a stage
        self.scopes = [scope.section(f"{self.prefix}layers.{index}.") for index in self.all_layers]
        self._layers = [make_layer(own, index) for index, own in enumerate(self.scopes)]
        self.embedding = self.lm_head = VocabularyMatrix(scope, self.embedding_name, *sizes)
        if not config.tie_word_embeddings:
            self.lm_head = VocabularyMatrix(scope, self.head_name, *sizes)
        self._ending = scope.section(self.prefix)
        self.norm = None
        if self.ends_with_norm:
            self.norm = self._ending.norm("norm", self.width, config.rms_norm_eps)

    @property
    def rope(self) -> Rope:
        """The one that sets the context length."""
        return self.ropes[0]

    def is_last(self, layers: range) -> bool:
        return layers.stop == self.all_layers.stop

    def weights(self, layers: range) -> list[Weight]:
        """The largest come first, so that their temporaries come and go while memory is empty."""
        ends: list[Weight] = [self.embedding.shard] if 0 in layers else []
        if self.is_last(layers):
            ends += [self.lm_head.shard, *self._ending.weights]
        return [*dict.fromkeys(ends), *(w for index in layers for w in self.scopes[index].weights)]

    def caches(self, layers: range) -> list[Cache]:
        return [cache for index in layers for cache in self.scopes[index].caches]

    def intermediate_widths(self, cut: int, exports: Exports) -> dict[str, int]:
        """What crosses the cut before layer `cut`, for sender and receiver alike. The input of
        that very layer crosses anyway, so the receiver exports it."""
        if cut == 0:
            return {}
        widths = {"hidden": self.streams * self.width}
        widths |= {aux_name(layer): self.width for layer in exports.aux_layers if layer < cut}
        for scope in reversed(self.scopes[cut:]):  # the first layer to mention a value decides
            widths |= scope.carried
        return {name: width for name, width in widths.items() if width}

    def forward(
        self,
        layers: range,
        exports: Exports,
        ops: Ops,
        batch: Batch,
        embedded: Tensor | None = None,
        around_layer: AroundLayer | None = None,
    ) -> Intermediates:
        """The tensors for the next stage; from the last one, its logits and exports."""
        if not layers:
            return {}
        carried = dict(batch.received)
        if layers.start:
            x = carried.pop("hidden")
        else:
            x = self.embed(ops, batch.tokens) if embedded is None else embedded
            x = x if self.embedding_scale == 1 else ops.scale(x, self.embedding_scale)
            x = ops.repeat(x, self.streams)
        for index in layers:
            if index in exports.aux_layers:
                carried[aux_name(index)] = self.aux_state(ops, x)
            with (around_layer or nullcontext)(index):
                x = self._layers[index](ops, x, batch, carried)
        if not self.is_last(layers):
            carried["hidden"] = x
            return {name: carried[name] for name in self.intermediate_widths(layers.stop, exports)}
        if layers.stop in exports.aux_layers:
            carried[aux_name(layers.stop)] = self.aux_state(ops, x)
        results = {name: carried[name] for name in map(aux_name, exports.aux_layers)}
        outputs = self.collapse(ops, ops.take_rows(x, batch.output_rows))
        head, norm = self.lm_head.shard.matrix, self.norm.norm if self.norm else None
        logits = ops.linear(outputs, head, norm, scale=self.logit_scale)
        results["logits"] = ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits
        return results | ({OUTPUT: x} if exports.output else {})

    def embed(self, ops: Ops, tokens: Tensor) -> Tensor:
        x = self.embedding.embed(ops, tokens)
        return self.after_lookup(ops, x) if self.after_lookup else x

    def aux_state(self, ops: Ops, x: Tensor) -> Tensor:
        """The mean of the streams."""
        return x if self.streams == 1 else ops.combine(x, self.streams)

    def normed(self, ops: Ops, x: Tensor) -> Tensor:
        return self.norm(ops, x) if self.norm else x

    def collapse(self, ops: Ops, x: Tensor) -> Tensor:
        """From the last layer's streams to one hidden state."""
        return self.aux_state(ops, x)
