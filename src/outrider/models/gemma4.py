"""Gemma 4. Its full layers have wider heads. The larger models have experts beside each MLP; the
edge models have an embedding for each layer, and later layers that read earlier layers' caches."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

from torch import Tensor

from outrider.cache.paged import PagedKV
from outrider.core.batch import Batch, Intermediates
from outrider.layers.attention import Attention, AttentionShape, BorrowingAttention
from outrider.layers.expert_mlps import PROJECTIONS, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm, Scalar
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import expert_names
from outrider.loading.index import Index
from outrider.loading.views import AnyChange, Scaled, SomeColumns, SomeRows
from outrider.modeling.block import FeedForward, Mixer, PostNormBlock, distinct
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Config, Names
from outrider.models.gemma2 import GEMMA_DEFAULTS, AboveZero, Gemma2, with_gemma_ends
from outrider.models.local_global import FULL, SLIDING, LayerType, LocalGlobal, settings_of
from outrider.ops.interface import Ops
from outrider.ops.types import Routing
from outrider.validation import Count, Positive

EMBEDDED = "embedded tokens"

Lenders = dict[LayerType, tuple[int, PagedKV]]  # the last layer of each type that has a cache


class Gemma4(LocalGlobal, kw_only=True):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    other_types: ClassVar[Names] = ("gemma4", "gemma4_unified", "gemma4_unified_text")
    gguf_architectures = ("gemma4",)
    gguf_names = (
        Gemma2.gguf_names
        | expert_names("moe", *PROJECTIONS)
        | {
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
            "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
            "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
        }
    )
    gguf_varying = ("attention.head_count_kv", "feed_forward_length")
    period = 6
    rope_defaults = {FULL: {"rope_theta": 1e6}, SLIDING: {"rope_theta": 1e4}}
    aliases = Gemma2.aliases | {"expert_intermediate_size": "moe_intermediate_size"}
    defaults = GEMMA_DEFAULTS | {"sliding_window": 512}
    other_keys = "per_layer_config vocab_size_per_layer_input"

    final_logit_softcapping: AboveZero | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # so text is causal
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: Count
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None

    def borrows(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def attention_shape(self, index: int) -> AttentionShape:
        shape = super().attention_shape(index)
        shape = replace(shape, score_scale=1.0, qk_norm="each head", value_norm=True)
        if self.layer_types[index] == SLIDING:
            return shape
        return replace(
            shape,
            head_size=self.global_head_dim,
            kv_heads=self.num_global_key_value_heads or shape.kv_heads,
            keys_as_values=self.attention_k_eq_v,
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        inner = self.intermediate_size * (1 + (self.use_double_wide_mlp and self.borrows(index)))
        mlp = MLP(layer / "mlp", self.hidden_size, inner, activation=self.activation)
        return ExpertsBeside(self, layer, mlp) if self.enable_moe_block else mlp

    def declare(self, scope: Scope) -> Decoder:
        return with_gemma_ends(Gemma4Decoder(self, scope), self.final_logit_softcapping)

    def adapt(self, index: Index) -> Index:
        if size := self.hidden_size_per_layer_input:  # each layer gets its part of these
            total, layers = size * self.num_hidden_layers, range(self.num_hidden_layers)
            changes: dict[str, Callable[[int], AnyChange]] = {
                "embed_tokens_per_layer": lambda n: SomeColumns(n * size, total),
                "per_layer_model_projection": lambda n: SomeRows(n * size, total),
                "per_layer_projection_norm": lambda n: SomeRows(0, size),
            }
            for module, change in changes.items():
                index = index.derived(module, {f"layers.{n}.{module}": change(n) for n in layers})
        if self.num_experts and self.moe_intermediate_size:
            names = {
                r"\.moe\.": ".",
                r"\.router\.proj\.": ".gate.",
                r"\.router\.scale$": ".router_norm.weight",
            }
            index = index.replaced(names).changed("router_norm", Scaled(self.hidden_size**-0.5))
            index = index.with_experts_apart(self.num_experts, self.moe_intermediate_size)
        return index

    @classmethod
    def complete(cls, config: Config) -> Config:
        if not config["rope_parameters"]:
            usual = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            config["rope_parameters"] = {FULL: usual}
        config = super().complete(config)
        if config.get("per_layer_config") is not None:
            full = settings_of(config, FULL, "head_dim", "num_key_value_heads")
            settings_of(config, SLIDING)
            config["global_head_dim"] = full.get("head_dim", config["head_dim"])
            config["num_global_key_value_heads"] = full.get("num_key_value_heads")
        elif not config.get("attention_k_eq_v"):
            config["num_global_key_value_heads"] = None
        usual_size = 0 if "unified" in str(config.get("text_type")) else 256
        size = config.get("hidden_size_per_layer_input", usual_size) or 0
        return config | {"hidden_size_per_layer_input": size}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        kinds, size = config["layer_types"], gguf.get("attention.key_length_swa")
        kv_heads = gguf.by_layer_type("attention.head_count_kv", kinds)
        gguf.assume("rope.dimension_count_swa", size)
        full = f"blk.{kinds.index(FULL)}.attn_" if FULL in kinds else ""
        return config | {
            "head_dim": size,
            "global_head_dim": config["head_dim"],
            "num_key_value_heads": kv_heads[SLIDING],
            "num_global_key_value_heads": kv_heads[FULL],
            "attention_k_eq_v": (gguf.has_tensor(f"{full}k.") and not gguf.has_tensor(f"{full}v."))
            or kv_heads[FULL] != kv_heads[SLIDING],
            "num_kv_shared_layers": gguf.count("attention.shared_kv_layers"),
            "use_double_wide_mlp": len(set(gguf.per_layer("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": gguf.count("embedding_length_per_layer_input"),
            "enable_moe_block": gguf.has_tensor(".ffn_gate_inp."),
            "num_experts": gguf.count("expert_count") or None,
            "top_k_experts": gguf.count("expert_used_count") or None,
            "moe_intermediate_size": gguf.expert_width,
            "final_logit_softcapping": gguf.get("final_logit_softcapping", float, 0.0) or None,
        }


class ExpertsBeside:
    """The MLP and the experts each have their own norms."""

    def __init__(self, config: Gemma4, scope: Scope, mlp: MLP) -> None:
        count, chosen, inner = (
            config.num_experts,
            config.top_k_experts,
            config.moe_intermediate_size,
        )
        if not (count and chosen and inner):
            raise ValueError(
                "config.json: enable_moe_block needs num_experts, top_k_experts and "
                "moe_intermediate_size"
            )
        width, epsilon, self._mlp = config.hidden_size, config.rms_norm_eps, mlp
        self._after_mlp = scope.norm("post_feedforward_layernorm_1", width, epsilon)
        self._before = scope.norm("pre_feedforward_layernorm_2", width, epsilon)
        self._after = scope.norm("post_feedforward_layernorm_2", width, epsilon)
        self._experts = MixtureOfExperts(
            scope,
            ExpertShape(width, inner, count, config.activation),
            Routing(chosen, "softmax", normalize=True),
            gains=scope.table("router.per_expert_scale", count),
            router_norm=scope.norm("router_norm", width, epsilon),
        )

    def __call__(
        self, ops: Ops, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch
    ) -> Tensor:
        dense = self._after_mlp(ops, self._mlp(ops, x, norm, None, batch))
        return ops.add(dense, self._after(ops, self._experts(ops, x, self._before, None, batch)))


class LayerEmbedding:
    """Only the embedded tokens cross a cut, and each stage holds the tables of its own layers."""

    def __init__(self, config: Gemma4, scope: Scope, index: int) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._size = size = config.hidden_size_per_layer_input
        scope.carried[EMBEDDED] = width if index else 0
        self._table = scope.linear(size, "sensitive", embed_tokens_per_layer=config.vocab_size)
        self._table.fraction_used = 0
        self._project = scope.linear(
            width, "sensitive", per_layer_model_projection=size, scale=width**-0.5
        )
        self._norm = scope.norm("per_layer_projection_norm", size, epsilon)
        activation = config.activation._replace(gated=False)
        self._gate = scope.linear(width, per_layer_input_gate=size, activation=activation)
        self._output = scope.linear(size, per_layer_projection=width, scale=2**-0.5)
        self._after = scope.norm("post_per_layer_input_norm", width, epsilon)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, embedded: Tensor) -> Tensor:
        looked_up = ops.scale(ops.embed(batch.tokens, self._table.matrix), self._size**0.5)
        own = ops.add(looked_up, self._norm(ops, self._project(ops, embedded)))
        update = self._output(ops, ops.multiply(own, self._gate(ops, x)))
        return ops.add(x, self._after(ops, update))


class Gemma4Block:
    def __init__(
        self, config: Gemma4, rope: Rope, scope: Scope, index: int, lenders: Lenders
    ) -> None:
        kind, shape = config.layer_types[index], config.attention_shape(index)
        attention: Mixer
        if not config.borrows(index):
            attention = Attention(scope / "self_attn", rope, shape, config.hidden_size)
            lenders[kind] = index, attention.cache
        elif kind in lenders:
            attention = BorrowingAttention(scope / "self_attn", rope, shape, lenders[kind][1])
        else:
            raise ValueError(f"config.json: layer {index} has no earlier {kind} cache to read")
        self._block = PostNormBlock(config, scope, attention, config.feed_forward(scope, index))
        has_table = config.hidden_size_per_layer_input > 0
        self._embedding = LayerEmbedding(config, scope, index) if has_table else None
        self._scalar, self._is_first = scope.add(Scalar(f"{scope.prefix}layer_scalar")), index == 0

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        if self._is_first:
            carried[EMBEDDED] = x
        x = self._block(ops, x, batch, carried)
        if self._embedding:
            x = self._embedding(ops, x, batch, carried[EMBEDDED])
        return ops.scale(x, self._scalar.value)


class Gemma4Decoder(Decoder):
    def __init__(self, config: Gemma4, scope: Scope) -> None:
        ropes = config.ropes()
        self.lenders: Lenders = {}

        def make_layer(own: Scope, index: int) -> Gemma4Block:
            return Gemma4Block(config, ropes[index], own, index, self.lenders)

        super().__init__(config, scope, distinct(ropes), make_layer)
        self.routes_by_token = config.hidden_size_per_layer_input > 0
        for index in filter(config.borrows, self.all_layers):
            self.last_cut = min(self.last_cut, self.lenders[config.layer_types[index]][0])
