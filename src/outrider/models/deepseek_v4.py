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
from outrider.loading.index import Index
from outrider.modeling.decoder import OUTPUT, Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config, Family
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, HeadPart, Routing
from outrider.validation import Count, Positive

# From what transformers saves to the released names
RENAMES = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}


class DeepseekV4(Family, kw_only=True):
    model_type = "deepseek_v4"
    architecture = "DeepseekV4ForCausalLM"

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

    def declare(self, scope: Scope) -> Decoder:
        return StreamDecoder(self, scope)

    def declare_mtp(self, target: Decoder) -> DraftHead:
        return Mtp(self, target)

    @classmethod
    def standardize(cls, config: Config) -> Config:
        if ratios := config.get("compress_ratios"):  # vLLM writes 1 for a layer with no compressor
            return config | {"compress_ratios": [ratio if ratio > 1 else 0 for ratio in ratios]}
        return config

    def adapt(self, index: Index) -> Index:
        def released_name(name: str) -> str:
            for saved, released in RENAMES.items():
                name = name.replace(saved, released)
            return name.removeprefix("model.")

        return index.renamed(released_name)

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
        sizes = (self.hidden_size, self.moe_intermediate_size, count)
        activation = Activation(limit=self.swiglu_limit)
        shape = ExpertShape(*sizes, activation, NUMBERED, self.n_shared_experts * sizes[1])
        routing = Routing(chosen, self.scoring_func, True, self.routed_scaling_factor)
        if self.mlp_layer_types[layer : layer + 1] == ["hash_moe"]:
            table = scope.table("gate.tid2eid", self.vocab_size, chosen, below=count)
            return MixtureOfExperts(scope, shape, routing, table=table)
        return MixtureOfExperts(scope, shape, routing, scope.table("gate.bias", count))


class DeepseekV4Layer:
    def __init__(self, config: DeepseekV4, rope: Rope, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._around_attention = HyperConnection(scope, "hc_attn", config.hyper_shape())
        self._attention_norm = scope.norm("attn_norm", width, epsilon)
        self._attention = config.attention(scope / "attn", rope, index)
        self._around_experts = HyperConnection(scope, "hc_ffn", config.hyper_shape())
        self._experts_norm = scope.norm("ffn_norm", width, epsilon)
        self._experts = config.experts(scope / "ffn", index)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        blend, mix = self._around_attention.read(ops, x)
        update = self._attention(ops, self._attention_norm(ops, blend), batch, carried)
        x = self._around_attention.write(ops, x, update, mix)
        blend, mix = self._around_experts.read(ops, x)
        update = self._experts(ops, blend, self._experts_norm, None, batch)
        return self._around_experts.write(ops, x, update, mix)

    def store(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        blend, _ = self._around_attention.read(ops, x)
        self._attention.store(ops, self._attention_norm(ops, blend), batch)


class StreamDecoder(Decoder):
    prefix, embedding_name, head_name = "", "embed", "head"

    def __init__(self, config: DeepseekV4, root: Scope) -> None:
        stretched, plain = config.rope("compress"), config.rope("main")

        def make_layer(scope: Scope, index: int) -> DeepseekV4Layer:
            return DeepseekV4Layer(
                config, stretched if config.ratio(index) else plain, scope, index
            )

        super().__init__(config, root, [stretched, plain], make_layer)
        self.streams = config.hc_mult
        self.routes_by_token = "hash_moe" in config.mlp_layer_types
        self._last_mix = HyperConnection(
            self._ending, "hc_head", config.hyper_shape(), only_reads=True
        )

    def collapse(self, ops: Ops, x: Tensor) -> Tensor:
        return self._last_mix.read(ops, x)[0]


class Mtp(DraftHead):
    """Its states are all the streams, neither collapsed nor normed."""

    def __init__(self, config: DeepseekV4, target: Decoder) -> None:
        width, epsilon, streams = config.hidden_size, config.rms_norm_eps, config.hc_mult
        self.scope = scope = Scope("mtp.0.")
        self.rope = config.rope("main")
        self.input_widths = dict.fromkeys((OUTPUT, "state"), streams * width)
        self.embedding, self.output = target.embedding.whole, target.lm_head.whole
        self._streams = [slice(each * width, (each + 1) * width) for each in range(streams)]
        self._token_norm = scope.norm("enorm", width, epsilon)
        self._state_norm = scope.norm("hnorm", width, epsilon)
        self._from_token = scope.linear(width, e_proj=width)
        self._from_state = scope.linear(width, h_proj=width)
        self._layer = DeepseekV4Layer(config, self.rope, scope, config.num_hidden_layers)
        self._last_mix = HyperConnection(scope, "hc_head", config.hyper_shape(), only_reads=True)
        self._norm = scope.norm("norm", width, epsilon)
        scope.spare_prefixes += ["mtp.0.emb", "mtp.0.head."]  # copies of the target's

    def absorb(self, ops: Ops, batch: Batch) -> Intermediates:
        state = batch.received[OUTPUT]
        self._layer.store(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: Ops, batch: Batch) -> Intermediates:
        state = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        collapsed, _ = self._last_mix.read(ops, state)
        return {"logits": self.output(ops, collapsed, self._norm), "state": state}

    def _input(self, ops: Ops, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        from_token = self._from_token(ops, tokens, self._token_norm)
        streams = (ops.join_heads(batch, 1, HeadPart(state, each)) for each in self._streams)
        inputs = [self._from_state(ops, each, self._state_norm, from_token) for each in streams]
        return ops.join(*((each, None) for each in inputs))
