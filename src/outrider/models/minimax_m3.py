"""MiniMax-M3: each key head attends to a few blocks of the context, which an indexer picks."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from outrider.layers.attention import AttentionShape
from outrider.layers.expert_mlps import NUMBERED, ExpertShape
from outrider.layers.experts import MixtureOfExperts
from outrider.layers.latent_attention import IndexShape
from outrider.layers.mlp import MLP
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.selective_attention import BlockIndexer, SelectiveAttention
from outrider.loading.gguf.metadata import GATING, GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward, SelfAttention
from outrider.modeling.family import Config
from outrider.models.gpt_oss import openai_swiglu
from outrider.models.llama import Llama
from outrider.models.minimax_m2 import MiniMaxM2
from outrider.ops.types import Activation, Routing
from outrider.validation import Positive

SHARED = dict(zip(("gate", "up", "down"), NUMBERED))
INDEXER_KEYS = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
INDEXER_ASSUMED = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}


class MiniMaxM3(Llama, kw_only=True):
    model_type = "minimax_m3_vl_text"
    architecture = "MiniMaxM3SparseForCausalLM"
    other_types = ("minimax_m3", "minimax_m3_vl")
    gguf_architectures = ("minimax-m3",)
    gguf_names = (
        MiniMaxM2.gguf_names
        | {f"ffn_{x}_shexp": f"block_sparse_moe.shared_experts.{y}" for x, y in SHARED.items()}
        | {f"indexer.{x}_{y}": f"self_attn.index_{x}_{y}" for x in "qk" for y in ("proj", "norm")}
    )
    gguf_interleaves_rope = False
    aliases = MiniMaxM2.aliases
    defaults = {
        "max_position_embeddings": 524288,
        "rope_parameters": {"rope_theta": 5e6},
        "num_key_value_heads": 4,
        "head_dim": 128,
    }
    assumed = {
        **dict.fromkeys(("use_qk_norm", "use_gemma_norm", "use_routing_bias"), True),
        "qk_norm_type": "per_head",
        "attention_output_gate": False,
        "scoring_func": "sigmoid",
        "n_shared_experts": 1,
        "swiglu_alpha": 1.702,
    }
    other_keys = """sparse_attention_config moe_layer_freq first_k_dense_replace rotary_dim
        moe_intermediate_size num_mtp_modules"""

    layer_types: list[Literal["full_attention", "indexed_attention"]]
    index_n_heads: Positive = 4
    index_head_dim: Positive = 128
    index_block_size: Positive = 128
    index_topk_blocks: Annotated[int, Meta(ge=2)] = 16
    index_local_blocks: Literal[1] = 1
    mlp_layer_types: list[Literal["dense", "sparse"]]
    dense_intermediate_size: Positive = 12288
    shared_intermediate_size: Positive = 3072
    num_local_experts: Positive = 128
    num_experts_per_tok: Positive = 4
    routed_scaling_factor: float = 2.0
    swiglu_limit: float = 7.0

    def __post_init__(self) -> None:
        if self.index_n_heads != self.num_key_value_heads:
            raise ValueError("index_n_heads has to equal num_key_value_heads")

    @property
    def activation(self) -> Activation:
        return openai_swiglu(self.swiglu_limit)

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="each head")

    def attention(self, layer: Scope, rope: Rope, index: int, inputs: int) -> SelfAttention:
        if self.layer_types[index] == "full_attention":
            return super().attention(layer, rope, index, inputs)
        scope, shape, block = (
            layer / "self_attn",
            self.attention_shape(index),
            self.index_block_size,
        )
        sizes = (self.index_n_heads, self.index_head_dim, self.index_topk_blocks * block)
        indexer = BlockIndexer(scope, rope, IndexShape(*sizes, reuses=False, pool=block), shape)
        return SelectiveAttention(scope, rope, shape, indexer)

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        width, count = self.hidden_size, self.num_local_experts
        if self.mlp_layer_types[index] == "dense":
            return MLP(
                layer / "mlp", width, self.dense_intermediate_size, activation=self.activation
            )
        scope, shared = layer / "block_sparse_moe", self.shared_intermediate_size
        shape = ExpertShape(
            width, self.intermediate_size, count, self.activation, NUMBERED, shared=shared
        )
        routing = Routing(self.num_experts_per_tok, "sigmoid", True, self.routed_scaling_factor)
        return MixtureOfExperts(
            scope, shape, routing, scope.table("e_score_correction_bias", count)
        )

    def adapt_safetensors(self, index: Index) -> Index:
        shared = {rf"(?<=shared_experts\.){old}_proj": new for old, new in SHARED.items()}
        index = index.replaced(shared | {r"^model\.mtp\.": "mtp."})
        heads = ("q_norm", "k_norm", "index_q_norm", "index_k_norm")
        return index.centered("input_layernorm", "post_attention_layernorm", "model.norm", *heads)

    @classmethod
    def complete(cls, config: Config) -> Config:
        layers, given = config["num_hidden_layers"], config.get("sparse_attention_config") or {}
        for key, value in INDEXER_ASSUMED.items():
            if given.get(key, value) != value:
                raise ValueError(
                    f"config.json: {key} is {given[key]!r}; only {value!r} is supported"
                )
        indexed = given.get("sparse_attention_freq", [0] * layers)
        sparse = config.get("moe_layer_freq") or [1] * layers
        usual = {
            "layer_types": ["indexed_attention" if x else "full_attention" for x in indexed],
            "mlp_layer_types": ["sparse" if each else "dense" for each in sparse],
        }
        config |= {new: given[old] for old, new in INDEXER_KEYS.items() if old in given}
        config |= {key: config.get(key) or value for key, value in usual.items()}
        return super().complete(config | {"hidden_act": "silu"})  # whatever it is called there

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        gguf.assume("expert_gating_func", GATING["sigmoid"])
        gguf.assume("expert_weights_norm", True)
        config, sparse = super().from_gguf(gguf) | gguf.experts(), gguf.sparse_layers()
        indexed = gguf.get("attention.indexer.types", list[bool], [x == "sparse" for x in sparse])
        return config | {
            "layer_types": ["indexed_attention" if x else "full_attention" for x in indexed],
            "index_n_heads": gguf.get("attention.indexer.head_count"),
            "index_head_dim": gguf.get("attention.indexer.key_length"),
            "index_block_size": gguf.get("attention.indexer.block_size"),
            "index_topk_blocks": gguf.get("attention.indexer.top_k"),
            "index_local_blocks": gguf.get("attention.indexer.local_blocks", int),
            "mlp_layer_types": sparse,
            "dense_intermediate_size": (gguf.shape("blk.0.ffn_up.weight") or (1,))[0],
            "shared_intermediate_size": gguf.expert_width * gguf.get("expert_shared_count"),
            "routed_scaling_factor": gguf.get("expert_weights_scale", float, 0.0) or 1.0,
        }
