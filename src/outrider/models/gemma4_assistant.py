"""Gemma 4's drafter: a few narrow layers that have only queries, and read the target's caches."""

from outrider.core.batch import Batch, Intermediates
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import distinct
from outrider.modeling.decoder import OUTPUT, Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.models.gemma4 import Gemma4, Gemma4Block, Gemma4Decoder
from outrider.ops.interface import Ops
from outrider.validation import Positive


class Gemma4Assistant(Gemma4, kw_only=True):
    model_type = "gemma4_assistant"
    architecture = "Gemma4AssistantForCausalLM"
    other_types = ("gemma4_unified_assistant",)
    gguf_architectures = ("gemma4-assistant",)
    gguf_names = Gemma4.gguf_names | {
        f"nextn.{each}_projection.weight": f"{each}_projection.weight" for each in ("pre", "post")
    }
    is_drafter = True
    # These shortlist tokens to save time. Here the whole head is used.
    other_keys = "use_ordered_embeddings num_centroids centroid_intermediate_top_k"

    backbone_hidden_size: Positive

    def borrows(self, index: int) -> bool:
        return True

    def declare(self, scope: Scope) -> Decoder:
        raise ValueError(
            'this is a drafter for Gemma 4: give it as speculative_config {"method": "mtp", '
            '"model": ...}, beside the model that it drafts for'
        )

    def declare_mtp(self, target: Decoder) -> DraftHead:
        sizes = (self.backbone_hidden_size, self.vocab_size)
        if not isinstance(target, Gemma4Decoder) or sizes != (target.width, target.vocab_size):
            raise ValueError(f"the assistant is for a Gemma 4 of width and vocabulary {sizes}")
        if target.peers.tensor.size > 1 or target.peers.decode.size > 1:
            raise ValueError(
                "the assistant reads the model's whole cache, which tensor_parallel_size and "
                "decode_context_parallel_size divide; use pipeline stages"
            )
        return Assistant(self, target)

    def adapt(self, index: Index) -> Index:
        return index.renamed(lambda name: None if name.startswith("masked_emb") else name)

    @classmethod
    def complete(cls, config: Config) -> Config:
        return super().complete({"hidden_size_per_layer_input": 0} | config)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | {"backbone_hidden_size": gguf.get("embedding_length_out")}


class Assistant(DraftHead):
    """A row's position is the last that the target has cached, and its token the one after."""

    def __init__(self, config: Gemma4Assistant, target: Gemma4Decoder) -> None:
        width, lenders = config.hidden_size, target.lenders
        for index, kind in enumerate(config.layer_types):
            own, cache = (
                config.attention_shape(index),
                lenders[kind][1] if kind in lenders else None,
            )
            if not cache or cache.head_size != own.head_size or own.heads % cache.heads:
                raise ValueError(f"the assistant's {kind} layers do not fit the model's")
        self.scope = scope = Scope("")
        self._ropes, self._target = config.ropes(lead=1), target
        self.reads_from = min(lenders[kind][0] for kind in config.layer_types)
        self.input_widths = dict.fromkeys((OUTPUT, "state"), target.width)
        self.embedding = target.embedding.whole
        head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.output = scope.add(scope.matrix(width, {head: config.vocab_size}, "sensitive"))
        scope.spare_prefixes += ["model.embed_tokens.", "lm_head."]
        self._input = scope.linear(2 * target.width, "sensitive", pre_projection=width)
        self._layers = [
            Gemma4Block(config, rope, scope / f"model.layers.{index}", index, lenders)
            for index, rope in enumerate(self._ropes)
        ]
        self._norm = scope.norm("model.norm", width, config.rms_norm_eps)
        self._state = scope.linear(width, "sensitive", post_projection=target.width)

    @property
    def ropes(self) -> list[Rope]:
        return distinct(self._ropes)

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        return {"state": self._target.normed(ops, batch.received[OUTPUT])}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        tokens = self._target.embed(ops, batch.tokens)
        x = self._input(ops, ops.join((tokens, None), (batch.received["state"], None)))
        for layer in self._layers:
            x = layer(ops, x, batch, {})
        return {"logits": self.output(ops, x, self._norm), "state": self._state(ops, x, self._norm)}
