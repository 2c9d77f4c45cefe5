"""DeepSeek-V4: compressed sparse attention and experts, on a residual of four streams."""

from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.compressed_attention import INDEXED_RATIO, CompressedAttention, CompressedShape
from outrider.layers.experts import NUMBERED, ExpertShape, MixtureOfExperts
from outrider.layers.hyper import HyperConnection, HyperShape
from outrider.layers.latent_attention import IndexShape
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.modeling.decoder import Decoder, DecoderConfig
from outrider.ops.sparse import Routing, SparseBackend
from outrider.validation import Count, Positive

# From what transformers saves to the released names
RENAMES = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}


class DeepseekV4Config(DecoderConfig, kw_only=True):
    num_attention_heads: Positive
    head_dim: Positive
    q_lora_rank: Positive
    o_groups: Positive
    o_lora_rank: Positive
    sliding_window: Positive
    layer_types: list[str]
    compress_rates: dict[str, Positive]
    rope_parameters: dict[Literal["main", "compress"], RopeSettings]

    index_n_heads: Positive
    index_head_dim: Positive
    index_topk: Positive
    use_index_cache: bool = False
    index_topk_pattern: str | None = None
    index_topk_freq: Positive = 1

    mlp_layer_types: list[Literal["hash_moe", "moe"]]
    moe_intermediate_size: Positive
    n_routed_experts: Positive
    n_shared_experts: Count
    num_experts_per_tok: Positive
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    routed_scaling_factor: float
    swiglu_limit: float

    hc_mult: Positive
    hc_sinkhorn_iters: Positive
    hc_eps: float

    def declare(self) -> "DeepseekV4":
        return DeepseekV4(self)

    def canonical_name(self, stored: str) -> str:
        for saved, released in RENAMES.items():
            stored = stored.replace(saved, released)
        return stored.removeprefix("model.")

    def rope(self, kind: Literal["main", "compress"]) -> Rope:
        return Rope(self.rope_parameters[kind], self.head_dim, self.max_position_embeddings)

    def hyper_shape(self) -> HyperShape:
        sizes = (self.hidden_size, self.hc_mult, self.hc_sinkhorn_iters)
        return HyperShape(*sizes, self.hc_eps, self.rms_norm_eps)

    def ratio(self, layer: int) -> int:
        """0 for a layer with only a window, as draft layers are."""
        return (
            self.compress_rates.get(self.layer_types[layer], 0)
            if layer < self.num_hidden_layers
            else 0
        )

    def attention(self, scope: Scope, rope: Rope, layer: int) -> CompressedAttention:
        shape = CompressedShape(
            self.hidden_size,
            self.num_attention_heads,
            self.head_dim,
            self.q_lora_rank,
            self.o_groups,
            self.o_lora_rank,
            self.sliding_window,
            self.rms_norm_eps,
        )
        sizes = (self.index_n_heads, self.index_head_dim, self.index_topk)
        index = IndexShape(*sizes, self._reuses_selection(layer))
        return CompressedAttention(scope, rope, shape, self.ratio(layer), index)

    def _reuses_selection(self, layer: int) -> bool:
        """Patterns and frequencies count only the layers that have an indexer."""
        number = sum(self.ratio(earlier) == INDEXED_RATIO for earlier in range(layer))
        if not self.use_index_cache or number == 0:
            return False
        if self.index_topk_pattern is not None:
            return self.index_topk_pattern[number : number + 1] == "S"
        return (number - 1) % self.index_topk_freq != 0

    def experts(self, scope: Scope, layer: int) -> MixtureOfExperts:
        count, chosen = self.n_routed_experts, self.num_experts_per_tok
        sizes = (self.hidden_size, self.moe_intermediate_size, count, self.n_shared_experts)
        shape = ExpertShape(*sizes, NUMBERED, self.swiglu_limit)
        routing = Routing(chosen, self.scoring_func, True, self.routed_scaling_factor)
        if self.mlp_layer_types[layer : layer + 1] == ["hash_moe"]:
            table = scope.table("gate.tid2eid", self.vocab_size, chosen, below=count)
            return MixtureOfExperts(scope, shape, routing, table=table)
        return MixtureOfExperts(scope, shape, routing, scope.table("gate.bias", count))


class DeepseekV4Layer:
    def __init__(self, config: DeepseekV4Config, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._around_attention = HyperConnection(scope, "hc_attn", config.hyper_shape())
        self._attention_norm = scope.norm("attn_norm", width, epsilon)
        self._attention = config.attention(scope / "attn", rope, index)
        self._around_experts = HyperConnection(scope, "hc_ffn", config.hyper_shape())
        self._experts_norm = scope.norm("ffn_norm", width, epsilon)
        self._experts = config.experts(scope / "ffn", index)

    def __call__(
        self, ops: SparseBackend, x: Tensor, batch: Batch, carried: Intermediates
    ) -> Tensor:
        blend, mix = self._around_attention.read(ops, x)
        update = self._attention(ops, ops.join((blend, self._attention_norm.norm)), batch, carried)
        x = self._around_attention.write(ops, x, update, mix)
        blend, mix = self._around_experts.read(ops, x)
        update = self._experts.mix(ops, ops.join((blend, self._experts_norm.norm)), batch)
        return self._around_experts.write(ops, x, update, mix)

    def remember(self, ops: SparseBackend, x: Tensor, batch: Batch) -> None:
        blend, _ = self._around_attention.read(ops, x)
        self._attention.remember(ops, ops.join((blend, self._attention_norm.norm)), batch)


class DeepseekV4(Decoder):
    prefix, embedding_name, head_name = "", "embed", "head"

    def __init__(self, config: DeepseekV4Config) -> None:
        stretched, plain = config.rope("compress"), config.rope("main")

        def make_layer(scope: Scope, index: int) -> DeepseekV4Layer:
            return DeepseekV4Layer(
                config, stretched if config.ratio(index) else plain, scope, index
            )

        super().__init__(config, [stretched, plain], make_layer)
        self.streams = config.hc_mult
        self.routes_by_token = "hash_moe" in config.mlp_layer_types
        self._last_mix = HyperConnection(
            self._ending, "hc_head", config.hyper_shape(), only_reads=True
        )

    def spread(self, ops: SparseBackend, x: Tensor) -> Tensor:
        return ops.join(*[(x, None)] * self.streams)

    def tap(self, ops: SparseBackend, x: Tensor) -> Tensor:
        return ops.combine(x, self.streams)

    def collapse(self, ops: SparseBackend, x: Tensor) -> Tensor:
        return self._last_mix.read(ops, x)[0]
