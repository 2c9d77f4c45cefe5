"""Qwen3.8-Flash-Next: Qwen3.5 on four gated streams, with an indexer and n-gram embeddings."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice
from typing import Annotated, Literal, cast

from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.hyper import GatedResidual
from outrider.layers.latent_attention import IndexShape
from outrider.layers.ngram_embedding import NgramEmbedding, NgramShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.selective_attention import MeanIndexer, SelectiveAttention
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.loading.views import SomeColumns
from outrider.modeling.block import SelfAttention
from outrider.modeling.decoder import OUTPUT, Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config
from outrider.models.qwen3_5_moe import Qwen3_5Moe
from outrider.ops.interface import Ops
from outrider.ops.types import HeadPart
from outrider.validation import Count, Positive

TABLE = "ple.ple_embedding.ngram_embedding"
GATE_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
    "down_inject": "down_and_inject",
}
GATES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "nextn.hc_head": "hyper_connection_mixer",
    "output_hc": "model.hyper_connection_mixer",
}


class Qwen4Exp(Qwen3_5Moe, kw_only=True):
    model_type = "qwen4_exp_text"
    architecture = "Qwen4ExpForCausalLM"
    other_types = ("qwen4_exp",)
    gguf_architectures = ("qwen4exp",)
    gguf_names = (
        Qwen3_5Moe.gguf_names
        | {
            f"{theirs}_{part}.weight": f"{ours}.{name}.weight"
            for theirs, ours in GATES.items()
            for part, name in GATE_PARTS.items()
        }
        | {f"indexer.{each}_proj": f"self_attn.indexer.{each}_proj" for each in "qk"}
        | {f"indexer.{each}_norm": f"self_attn.indexer.{each}_layernorm" for each in "qk"}
        | {
            f"ple_{each}": f"ple.{each}"
            for each in ("norm_key", "norm_query", "norm_conv", "conv1d")
        }
        | {"ple_key": "ple.key_proj", "ple_value": "ple.value_proj"}
    )
    centered_norms = (
        *Qwen3_5Moe.centered_norms,
        *("hc_norm", "q_layernorm", "k_layernorm", "norm_key", "norm_query", "norm_conv"),
    )
    attends = "indexed_attention"
    defaults = {
        "rope_parameters": {"rope_theta": 1e4},
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
        "eos_token_id": None,
    }
    other_keys = "number_of_conv_states seed"

    hc_count: Positive
    hc_lowrank: Positive

    indexer_n_heads: Positive
    indexer_kv_heads: Literal[1]
    indexer_head_dim: Positive
    indexer_budget: Positive
    indexer_compress_ratio: Positive

    ple_layer_ids: list[int]  # counted from one
    ple_embed_dim: Positive
    ple_conv_kernel_size: Positive
    ngram_size: Annotated[int, Meta(ge=2)]
    heads_per_ngram: Positive
    ngram_vocab_size_base: Positive
    make_ngram_vocab_size_divisible_by: Positive
    split_ngram_parts: Positive
    eos_token_id: Count | list[Count] | None
    # A GGUF file gives these instead of what they follow from.
    ngram_head_sizes: list[Positive] | None = None
    ngram_table_rows: Positive | None = None
    ngram_multipliers: list[int] | None = None

    def declare(self, scope: Scope) -> Decoder:
        return GatedDecoder(self, scope)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        return Mtp(self, target)

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        sizes = (self.indexer_n_heads, self.indexer_head_dim, self.indexer_budget)
        picking = IndexShape(*sizes, reuses=False, pool=self.indexer_compress_ratio)
        scope, shape = layer / "self_attn", self.attention_shape(index)
        return SelectiveAttention(
            scope, rope, shape, MeanIndexer(scope / "indexer", rope, picking, shape)
        )

    def gated_residual(self, scope: Scope, writes: bool = True) -> GatedResidual:
        sizes = (self.hidden_size, self.hc_count, self.hc_lowrank)
        return GatedResidual(scope, *sizes, self.rms_norm_eps, writes)

    def ngram_shape(self, index: int) -> NgramShape:
        """Each head of each such layer has the next prime for its size."""
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        first = heads * self.ple_layer_ids.index(index + 1)
        primes = islice(_primes(self.ngram_vocab_size_base), first, first + heads)
        sizes = self.ngram_head_sizes or list(primes)
        padding = -sum(sizes) % self.make_ngram_vocab_size_divisible_by
        rows = self.ngram_table_rows or sum(sizes) + padding
        each = -(-rows // self.split_ngram_parts)
        shards = [min(each, rows - start) for start in range(0, rows, each)]
        ends = self.eos_token_id
        separator = cast(int, ends[0] if isinstance(ends, list) else ends)
        width = self.ple_embed_dim // heads
        return NgramShape(self.ngram_size, sizes, shards, width, separator, self.ngram_multipliers)

    def adapt(self, index: Index) -> Index:
        size, rank = self.indexer_head_dim, self.hc_lowrank
        index = index.split("index_qk_proj", q_proj=self.indexer_n_heads * size, k_proj=size)
        return super().adapt(
            index.split(
                "down_and_inject", input_mix_weight_down=rank, block_inject_weight=self.hc_count
            )
        )

    def adapt_safetensors(self, index: Index) -> Index:
        """An FP8 table has one scale for all its shards."""
        tensors = dict(index.tensors)
        for name in (each for each in index.tensors if f"{TABLE}.shard_" in each):
            table, _, _ = name.rpartition(".shard_")
            if scale := index.tensors.get(f"{table}.weight_scale"):
                tensors[f"{name}_scale"] = scale
                tensors.pop(f"{table}.weight_scale", None)
        return super().adapt_safetensors(replace(index, tensors=tensors))

    @classmethod
    def complete(cls, config: Config) -> Config:
        return super().complete(config) | {
            "ple_layer_ids": sorted(set(config.get("ple_layer_ids") or ())),
            "ple_embed_dim": config.get("ple_embed_dim") or config["hidden_size"],
        }

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf) | {
            "output_gate_type": "sigmoid",
            "hc_count": gguf.get("hyper_connection.count"),
            "hc_lowrank": gguf.get("hyper_connection.low_rank"),
            "indexer_n_heads": gguf.get("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": gguf.get("attention.indexer.key_length"),
            "indexer_budget": gguf.get("attention.indexer.top_k"),
            "indexer_compress_ratio": gguf.largest("attention.compress_ratios"),
        }
        if not (layers := gguf.get("ple.layers", list[Count], [])):
            return config
        sizes = gguf.get("ple.head_vocab_sizes", list[Positive])
        rows, width = gguf.shape("per_layer_token_embd.weight") or (0, 0)
        offsets = gguf.get("ple.head_offsets", list[Count])
        if len(layers) > 1 or offsets != [0, *accumulate(sizes[:-1])] or rows < sum(sizes):
            raise ValueError("its n-gram table, per_layer_token_embd, does not match its metadata")
        return config | {
            "ple_layer_ids": [layers[0] + 1],
            "ple_embed_dim": width * len(sizes),
            "ple_conv_kernel_size": gguf.get("ple.conv_kernel"),
            "ngram_size": gguf.get("ple.ngram_size"),
            "heads_per_ngram": gguf.get("ple.heads_per_ngram"),
            "eos_token_id": gguf.get("ple.eos_token_id", Count),
            "ngram_head_sizes": sizes,
            "ngram_table_rows": rows,
            "ngram_multipliers": gguf.get("ple.layer_multipliers", list[int]),
        }

    def adapt_gguf(self, index: Index) -> Index:
        width, index = self.hidden_size, super().adapt_gguf(index)
        halves = {
            "fc_embedding": SomeColumns(0, 2 * width),
            "fc_hidden": SomeColumns(width, 2 * width),
        }
        for layer in (each - 1 for each in self.ple_layer_ids):
            index = index.replaced({"^per_layer_token_embd": f"model.layers.{layer}.{TABLE}.whole"})
            shards = {f"shard_{n}": rows for n, rows in enumerate(self.ngram_shape(layer).shards)}
            index = index.split(f"{TABLE}.whole", 1, **shards)
        return index.derived("mtp.fc", halves)


def _primes(start: int) -> Iterator[int]:
    candidates = count(max(2, start))
    return (n for n in candidates if all(n % each for each in range(2, math.isqrt(n) + 1)))


class GatedBlock:
    def __init__(self, config: Qwen4Exp, rope: Rope, scope: Scope, index: int) -> None:
        self._ngrams = None
        if index + 1 in config.ple_layer_ids:
            sizes = (config.hidden_size, config.hc_count, config.ple_conv_kernel_size)
            shape = config.ngram_shape(index)
            self._ngrams = NgramEmbedding(scope / "ple", shape, *sizes, config.rms_norm_eps)
        self._around_mixer = config.gated_residual(scope / "attn_hyper_connection")
        self._mixer = config.mixer(scope, rope, index)
        self._around_experts = config.gated_residual(scope / "mlp_hyper_connection")
        self._experts = config.feed_forward(scope, index)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        x = self._ngrams(ops, x, batch) if self._ngrams else x
        blend, normed = self._around_mixer.read(ops, x)
        update = self._mixer(ops, blend, None, None, batch, carried)
        x = self._around_mixer.write(ops, x, update, normed)
        blend, normed = self._around_experts.read(ops, x)
        update = self._experts(ops, blend, None, None, batch)
        return self._around_experts.write(ops, x, update, normed)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        blend, _ = self._around_mixer.read(ops, x)
        cast(SelfAttention, self._mixer).store(ops, blend, None, batch)


class GatedDecoder(Decoder):
    ends_with_norm = False

    def __init__(self, config: Qwen4Exp, scope: Scope) -> None:
        rope = config.rope()
        super().__init__(config, scope, [rope], lambda own, n: GatedBlock(config, rope, own, n))
        self.streams, self.routes_by_token = config.hc_count, bool(config.ple_layer_ids)
        self._last_mix = config.gated_residual(self._ending / "hyper_connection_mixer", False)

    def collapse(self, ops: Ops, x: Tensor) -> Tensor:
        return self._last_mix.read(ops, x)[0]


class Mtp(DraftHead):
    """Its states are all the streams, before they are blended."""

    def __init__(self, config: Qwen4Exp, target: Decoder) -> None:
        width, epsilon, streams = config.hidden_size, config.rms_norm_eps, config.hc_count
        self.scope = scope = Scope("mtp.")
        self.rope = config.rope()
        self.input_widths = dict.fromkeys((OUTPUT, "state"), streams * width)
        self.embedding, self.output = target.embedding.whole, target.lm_head.whole
        self._streams = [slice(each * width, (each + 1) * width) for each in range(streams)]
        self._token_norm = scope.norm("pre_fc_norm_embedding", width, epsilon)
        self._state_norm = scope.norm("pre_fc_norm_hidden", streams * width, epsilon)
        self._from_token = scope.linear(width, "sensitive", fc_embedding=width)
        self._from_state = scope.linear(width, "sensitive", fc_hidden=width)
        self._layer = GatedBlock(config, self.rope, scope / "layers.0", config.num_hidden_layers)
        self._last_mix = config.gated_residual(scope / "hyper_connection_mixer", writes=False)
        scope.spare_prefixes += ["mtp.embed_tokens.", "mtp.shared_head.head."]  # the target's

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        state = batch.received[OUTPUT]
        self._layer.store(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        state = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        return {"logits": self.output(ops, self._last_mix.read(ops, state)[0]), "state": state}

    def _input(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        from_token = self._from_token(ops, tokens, self._token_norm)
        normed = self._state_norm.in_groups(ops, state, len(self._streams))
        streams = (ops.join_parts(HeadPart(normed, each)) for each in self._streams)
        inputs = [self._from_state(ops, each, residual=from_token) for each in streams]
        return ops.join(*((each, None) for each in inputs))
