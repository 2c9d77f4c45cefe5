"""A block head on the last stage. modeling/block_head.py has its maths."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from outrider.config.options import EngineOptions
from outrider.config.speculative import SpeculativeConfig
from outrider.core.batch import Intermediates
from outrider.core.spans import Span, SpanResult
from outrider.kv_transfer.config_key import config_key
from outrider.layers.scope import Scope
from outrider.layers.weights import Weight
from outrider.loading.repository import Repository
from outrider.modeling.block_head import BlockConfig, BlockHead
from outrider.modeling.decoder import Decoder, Exports
from outrider.ops.threads import torch_on_one_thread
from outrider.ops.types import DRAW
from outrider.runner.source import ModelSource, WeightSource
from outrider.sampling.sampler import Samples, Slot
from outrider.speculation.block_layouts import read_block_head, read_own_head
from outrider.speculation.confidence import confidence
from outrider.speculation.dflash_layers import DFlashLayers
from outrider.speculation.head import HeadMethod, HeadWorker
from outrider.speculation.head_files import check_fit, open_weights, take_target_ids, weights_among
from outrider.speculation.method import DraftWorker, Target
from outrider.speculation.stopwatch import Stopwatch


class DFlash(HeadMethod, frozen=True, tag="dflash"):
    """The head's own files say which of the small heads it has."""

    lookahead = 0

    config: BlockConfig
    target_ids: list[int] | None = None

    @classmethod
    def open(cls, config: SpeculativeConfig, target: Target) -> Self:
        try:
            method = cls._apart(config, target) if config.model else cls._own(config, target)
            if method.config.mask_token_id >= target.model.vocab_size:
                raise ValueError("its mask token is outside the model's vocabulary")
        except ValueError as error:
            head = f"the head {config.model}: " if config.model else ""
            raise ValueError(f"speculative_config: {head}{error}") from None
        own = method.config
        rows = config.num_speculative_tokens + own.block_size - own.guesses
        rows = min(own.block_size, rows, target.options.max_num_batched_tokens)
        return replace(method, config=replace(own, block_size=rows))

    @classmethod
    def _apart(cls, wanted: SpeculativeConfig, target: Target) -> Self:
        assert wanted.model
        repository = Repository(wanted.model, wanted.revision)
        config, index = read_block_head(repository, target)
        ids = take_target_ids(config.draft_vocab_size, target.model, index, bool(repository.gguf))
        scope = _declare(config, target.model).scope
        return cls(open_weights(scope, index, repository, wanted, target.options), config, ids)

    @classmethod
    def _own(cls, wanted: SpeculativeConfig, target: Target) -> Self:
        if not (found := stored_block_head(target.source, target.model)):
            raise ValueError("the checkpoint has no DSpark head of its own; give one as 'model'")
        source, _, config = found
        bits = wanted.quantization or source.precision.quantization
        return cls(replace(source, precision=replace(source.precision, quantization=bits)), config)

    @property
    def exports(self) -> Exports:
        return Exports(tuple(sorted(set(self.config.aux_layers))))

    @property
    def block_rows(self) -> int:
        return self.config.block_size

    def most_drafts(self, config: SpeculativeConfig) -> int:
        return self.config.guesses

    def declare(self, target: Decoder, options: EngineOptions) -> DraftWorker:
        config = self.config
        # These keys are part of the KV store's format.
        settings = {"layer": config.layer and config_key(config.layer), "taps": config.aux_layers}
        head = _declare(config, target)
        return BlockDrafter(
            self.source, head, target.vocab_size, options, settings, self.target_ids
        )


class DSpark(DFlash, frozen=True, tag="dspark"):
    pass


def stored_block_head(
    source: ModelSource, model: Decoder
) -> tuple[WeightSource, list[Weight], BlockConfig] | None:
    if "dspark_block_size" not in source.config:
        return None
    config, index = read_own_head(source.config, source.index)
    check_fit(model, model.width, model.vocab_size, config.aux_layers, None)
    scope = _declare(config, model).scope
    scope.spare_prefixes += ["mtp.emb", "mtp.head."]  # copies of the target's
    weights = weights_among(replace(source, index=index), model, scope, "the DSpark head")
    return (weights, scope.weights, config) if weights else None


def _declare(config: BlockConfig, target: Decoder) -> BlockHead:
    scope = Scope(config.prefix)
    if config.layer:
        return BlockHead(config, target, scope, DFlashLayers(config, scope))
    if backbone := target.config.declare_backbone(scope, config.num_layers):
        return BlockHead(config, target, scope, backbone)
    raise ValueError(f"its layers are not of a kind that {target.config.model_type} models have")


@dataclass
class Block:
    """A request's guesses in the making."""

    span: Span
    slot: Slot
    result: SpanResult
    wanted: int


class BlockDrafter(HeadWorker):
    """Its one pass is long enough that waiting for the step's samples first costs little."""

    passes = 1
    head: BlockHead

    @torch_on_one_thread()
    def follow(
        self, spans: list[Span], samples: Samples, exports: Intermediates
    ) -> list[tuple[int, float]]:
        with self.runner.snapshots(spans):
            self._absorb(self._batches.build([replace(x, num_outputs=0) for x in spans], exports))
        blocks = [x for pair in zip(spans, samples.results()) if (x := self._block(*pair))]
        # The drafts of more blocks than fit in a step would not fit in the next one either.
        del blocks[len(self._batches.full.tokens) // self.head.config.block_size :]
        if not blocks:
            return []
        stopwatch = Stopwatch(self._ops.device)
        outputs = self._draft(self._batches.build([block.span for block in blocks], {}))
        logits, states = (outputs[x].unflatten(0, (len(blocks), -1)) for x in ("logits", "state"))
        for depth in range(max(block.wanted for block in blocks)):
            self._guess(blocks, logits[:, depth].contiguous(), states[:, depth].contiguous(), depth)
            stopwatch.lap()
        return [(len(blocks), seconds) for seconds in stopwatch.read()]

    def _block(self, span: Span, result: SpanResult) -> Block | None:
        slot, config = self._slot_of(span), self.head.config
        if slot.reads_history:
            slot.write(span)
        if not (span.drafts_wanted and result.tokens) or result.error:
            return None
        anchor = span.end - span.num_outputs + len(result.prompt_logprobs) + len(result.tokens)
        tokens = [result.tokens[-1]] + [config.mask_token_id] * (config.block_size - 1)
        own = Span(span.slot, anchor, tokens, config.guesses, 0, [])
        return Block(own, slot, result, span.drafts_wanted)

    def _guess(self, blocks: list[Block], logits: Tensor, states: Tensor, depth: int) -> None:
        head, ops, features = self.head, self._ops, [states]
        latest = [(block.result.drafts or block.result.tokens)[-1] for block in blocks]
        previous = torch.tensor(latest, dtype=torch.int32, device=ops.device)
        if head.markov:
            logits, embedded = head.markov(ops, logits, previous)
            features.append(embedded)
        logits, draws = self._widen(logits), []
        for block, token, row in zip(blocks, latest, logits):
            position = block.span.start + depth
            if block.slot.reads_history and depth < block.wanted:
                block.slot.write(Span(block.span.slot, position, [token], 0, 0, []))
                block.slot.edit(row, position + 1)
                block.wanted = depth if block.slot.dead_ends else block.wanted
            draws.append(block.slot.draw(position + 1, self._vocab_size))
        if head.selector:
            logits = head.selector(ops, logits, states, previous)
        tokens = ops.sample(logits, np.array(draws, DRAW))
        odds = (
            head.confidence(features) if head.confidence else map(confidence, logits, tokens, draws)
        )
        for block, token, own in zip(blocks, tokens, odds):
            if depth < block.wanted:
                block.result.drafts.append(token)
                block.result.confidences.append(own)
