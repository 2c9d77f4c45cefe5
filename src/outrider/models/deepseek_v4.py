"""DeepSeek-V4: compressed sparse attention and experts, on a residual of four streams."""

from typing import Literal

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.compressed_attention import INDEXED_RATIO, CompressedAttention, CompressedShape
from outrider.layers.expert_mlps import NUMBERED, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.hyper import HyperConnection, HyperShape
from outrider.layers.latent_attention import IndexShape
from outrider.layers.rope import Rope, RopeSettings
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.gguf.names import DRAFT_NAMES, expert_names
from outrider.loading.index import Index
from outrider.loading.views import SomeColumns
from outrider.modeling.block_head import Backbone
from outrider.modeling.decoder import OUTPUT, Decoder
from outrider.modeling.draft_head import DraftHead
from outrider.modeling.family import Config, Family
from outrider.ops.interface import Ops
from outrider.ops.types import Activation, HeadPart, Routing
from outrider.validation import Count, Positive

HYPER_PARTS = ("fn", "base", "scale")
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
# By a layer's entry in compress_ratios. vLLM writes 1 for a layer with no compressor.
LAYER_TYPES = {0: "sliding_attention", 1: "sliding_attention", 4: SPARSE, 128: HEAVY}
# From what transformers saves to the released names
RENAMES = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}


class DeepseekV4(Family, kw_only=True):
    model_type = "deepseek_v4"
    architecture = "DeepseekV4ForCausalLM"
    gguf_architectures = ("deepseek4",)
    gguf_names = (
        DRAFT_NAMES
        | expert_names("ffn", *NUMBERED)
        | {
            f"ffn_{x}_shexp": f"ffn.shared_experts.{y}"
            for x, y in zip(("gate", "up", "down"), NUMBERED)
        }
        | {f"hc_{x}_{y}.weight": f"hc_{x}_{y}" for x in ("attn", "ffn") for y in HYPER_PARTS}
        | {f"output_hc_{each}.weight": f"hc_head_{each}" for each in HYPER_PARTS}
        | {
            f"{theirs}_compressor_{part}": f"{ours}.compressor.{name}"
            for theirs, ours in (("attn", "attn"), ("indexer", "attn.indexer"))
            for part, name in (
                ("kv", "wkv"),
                ("gate", "wgate"),
                ("norm", "norm"),
                ("ape.weight", "ape"),
            )
        }
        | {
            "attn_norm": "attn_norm",
            "attn_sinks.weight": "attn.attn_sink",
            "attn_q_a": "attn.wq_a",
            "attn_q_a_norm": "attn.q_norm",
            "attn_q_b": "attn.wq_b",
            "attn_kv": "attn.wkv",
            "attn_kv_a_norm": "attn.kv_norm",
            "attn_output_a": "attn.wo_a",
            "attn_output_b": "attn.wo_b",
            "indexer.attn_q_b": "attn.indexer.wq_b",
            "indexer.proj": "attn.indexer.weights_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
            "exp_probs_b.bias": "ffn.gate.bias",
        }
    )
    aliases = {"num_local_experts": "n_routed_experts"}
    defaults = {
        "max_position_embeddings": 1048576,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000.0,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "num_hash_layers": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    }
    assumed = {
        "hidden_act": "silu",
        "norm_topk_prob": True,
        "attention_bias": False,
        "mlp_bias": False,
    }
    other_keys = """compress_ratios compress_rate_csa compress_rate_hca compress_rope_theta
        qk_rope_head_dim num_hash_layers num_key_value_heads topk_method intermediate_size"""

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

    def declare_backbone(self, scope: Scope, layers: int) -> Backbone:
        return DraftStreams(self, scope, layers)

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers, hashed = config["num_hidden_layers"], config["num_hash_layers"]
        usual = [4 if index > 2 and index % 2 else 128 for index in range(layers)]
        ratios = config.get("compress_ratios") or usual
        if not LAYER_TYPES.keys() >= set(ratios):
            raise ValueError(f"config.json: compress_ratios may only be 0, 4 or 128, not {ratios}")
        kinds = config.get("layer_types") or [LAYER_TYPES[each] for each in ratios]
        mlps = config.get("mlp_layer_types") or ["hash_moe"] * hashed + ["moe"] * layers
        rates = dict(config.get("compress_rates") or {SPARSE: 4, HEAVY: 128})
        for kind, key in ((SPARSE, "compress_rate_csa"), (HEAVY, "compress_rate_hca")):
            rates[kind] = config.get(key) or rates[kind]
        if inner := config.get("intermediate_size"):  # to transformers, the two keys are one
            config["moe_intermediate_size"] = inner
        return config | {
            "layer_types": kinds[:layers],
            "mlp_layer_types": mlps[:layers],
            "compress_rates": rates,
            "rope_parameters": _ropes(config),
        }

    @classmethod
    def doubt(cls, config: Config) -> str | None:
        scheme = config.get("quantization_config") or {}
        if scheme and not (config.get("expert_dtype") or scheme.get("quant_algo")):
            return (
                "config.json has no expert_dtype, so the experts are counted as FP8. DeepSeek's "
                'own files have FP4, at about half the size: --hf-overrides \'{"expert_dtype": '
                '"fp4"}\' counts that'
            )
        return None

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        limits = {*gguf.get("swiglu_clamp_exp", list[float])}
        if len(limits | {*gguf.get("swiglu_clamp_shexp", list[float], [])}) != 1:
            raise ValueError("its layers differ in swiglu_clamp, which is not supported")
        gguf.assume("expert_gating_func", GATING["sqrtsoftplus"])
        config = gguf.common() | gguf.routing(normalized=True)
        return config | {
            "intermediate_size": None,
            "head_dim": gguf.get("attention.key_length"),
            "qk_rope_head_dim": gguf.get("rope.dimension_count"),
            "q_lora_rank": gguf.get("attention.q_lora_rank"),
            "o_groups": gguf.get("attention.output_group_count"),
            "o_lora_rank": gguf.get("attention.output_lora_rank"),
            "sliding_window": gguf.get("attention.sliding_window"),
            "compress_ratios": gguf.get("attention.compress_ratios", list[Count]),
            "compress_rope_theta": gguf.get("attention.compress_rope_freq_base", float),
            "index_n_heads": gguf.get("attention.indexer.head_count"),
            "index_head_dim": gguf.get("attention.indexer.key_length"),
            "index_topk": gguf.get("attention.indexer.top_k"),
            "num_hash_layers": gguf.get("hash_layer_count", Count),
            "swiglu_limit": limits.pop(),
            "hc_mult": gguf.get("hyper_connection.count"),
            "hc_sinkhorn_iters": gguf.get("hyper_connection.sinkhorn_iterations"),
            "hc_eps": gguf.get("hyper_connection.epsilon", float),
        }

    def adapt_gguf(self, index: Index) -> Index:
        """The MTP layer comes in a file of its own, with its last mixer in the model's place."""
        draft, width = rf"^model\.layers\.{self.num_hidden_layers}\.", self.hidden_size
        names = {rf"{draft}shared_head\.": "mtp.0.", draft: "mtp.0.", "^lm_head": "head"}
        if "model.layers.0.attn_norm.weight" not in index:
            names["^hc_head_"] = "mtp.0.hc_head_"
        halves = {"e_proj": SomeColumns(0, 2 * width), "h_proj": SomeColumns(width, 2 * width)}
        return index.replaced(names).derived("eh_proj", halves)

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

    def attention(
        self, scope: Scope, rope: Rope, layer: int, in_blocks: bool
    ) -> CompressedAttention:
        shape = CompressedShape(
            self.hidden_size,
            self.num_attention_heads,
            self.head_dim,
            self.q_lora_rank,
            self.o_groups,
            self.o_lora_rank,
            self.sliding_window,
            self.rms_norm_eps,
            in_blocks,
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
        shape = ExpertShape(*sizes, activation, NUMBERED, shared=self.n_shared_experts * sizes[1])
        routing = Routing(chosen, self.scoring_func, True, self.routed_scaling_factor)
        if self.mlp_layer_types[layer : layer + 1] == ["hash_moe"]:
            table = scope.table("gate.tid2eid", self.vocab_size, chosen, below=count)
            return MixtureOfExperts(scope, shape, routing, table=table)
        return MixtureOfExperts(scope, shape, routing, scope.table("gate.bias", count))


def _ropes(config: Config) -> Config:
    """Only the compressed layers are stretched, and with no gain."""
    rope = config["rope_parameters"]
    flat = {key: value for key, value in rope.items() if key not in ("main", "compress")}
    if rope.keys() == {"main", "compress"}:
        return rope
    rotary = config.get("qk_rope_head_dim")
    usual = rotary / config["head_dim"] if rotary else 1 / 8
    share = {"partial_rotary_factor": config.get("partial_rotary_factor") or usual}
    gain = {"attention_factor": 1.0} if flat.get("rope_type") == "yarn" else {}
    return {
        "main": {"rope_theta": config.get("rope_theta") or flat.get("rope_theta", 1e4)} | share,
        "compress": gain | flat | {"rope_theta": config["compress_rope_theta"]} | share,
    }


class DeepseekV4Layer:
    def __init__(
        self, config: DeepseekV4, rope: Rope, scope: Scope, index: int, in_blocks: bool = False
    ) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._around_attention = HyperConnection(scope, "hc_attn", config.hyper_shape())
        self._attention_norm = scope.norm("attn_norm", width, epsilon)
        self._attention = config.attention(scope / "attn", rope, index, in_blocks)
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

    def remember(self, ops: Ops, context: Tensor, batch: Batch) -> None:
        self._attention.store(ops, context, batch)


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


class DraftStreams(Backbone):
    """The layers of its DSpark head."""

    judges_before_norm = True

    def __init__(self, config: DeepseekV4, scope: Scope, layers: int) -> None:
        self.rope, self.streams, self.epsilon = (
            config.rope("main"),
            config.hc_mult,
            config.rms_norm_eps,
        )
        self.layers = [
            DeepseekV4Layer(
                config, self.rope, scope / f"layers.{n}", config.num_hidden_layers, True
            )
            for n in range(layers)
        ]
        self._last_mix = HyperConnection(scope, "hc_head", config.hyper_shape(), only_reads=True)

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
