"""DeepSeek-V3.2: V3, with an indexer that picks the tokens that each query attends to."""

from typing import ClassVar, Literal

from outrider.layers.latent_attention import IndexShape
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.family import Config, Names
from outrider.models.deepseek_v3 import DeepseekV3
from outrider.validation import Positive


class DeepseekV32(DeepseekV3, kw_only=True):
    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    gguf_architectures: ClassVar[Names] = ("deepseek32",)
    gguf_names = DeepseekV3.gguf_names | {
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }
    indexer_interleaves_rope: ClassVar[bool] = False
    defaults = {
        "max_position_embeddings": 163840,
        "index_topk": 2048,
        "num_nextn_predict_layers": None,
    }
    other_keys = "layer_types"

    index_topk: Positive | None = None
    index_n_heads: Positive = 64
    index_head_dim: Positive = 128
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: Positive = 1
    index_skip_topk_offset: int = 2

    def indexer(self, index: int) -> IndexShape | None:
        if self.index_topk is None:
            return None
        sizes = (self.index_n_heads, self.index_head_dim, self.index_topk)
        return IndexShape(*sizes, self._reuses_selection(index), self.indexer_interleaves_rope)

    def _reuses_selection(self, index: int) -> bool:
        if index >= self.num_hidden_layers:  # a draft layer
            return False
        if kinds := self.indexer_types or self.index_topk_pattern:
            reuses = index < len(kinds) and kinds[index] in ("shared", "S")
        else:
            reuses = max(index - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0
        if reuses and index == 0:
            raise ValueError("config.json: the first layer has no earlier top-k to reuse")
        return reuses

    @classmethod
    def complete(cls, config: Config) -> Config:
        dense, layers = config["first_k_dense_replace"], range(config["num_hidden_layers"])
        usual = ["dense" if index < dense else "sparse" for index in layers]
        return config | {"mlp_layer_types": config.get("mlp_layer_types") or usual}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        layers = config["num_hidden_layers"]
        stored = [gguf.has_tensor(f"blk.{i}.indexer.attn_k.weight") for i in range(layers)]
        if gguf.architecture == "glm-dsa" and config["max_position_embeddings"] >= 1 << 20:
            # Early files of GLM-5.2 have an indexer in every layer, and only their context tells.
            stored = [own and (index < 2 or index % 4 == 2) for index, own in enumerate(stored)]
        selects = gguf.get("attention.indexer.types", list[bool], stored)
        return config | {
            "index_n_heads": gguf.get("attention.indexer.head_count"),
            "index_head_dim": gguf.get("attention.indexer.key_length"),
            "index_topk": gguf.get("attention.indexer.top_k"),
            "indexer_types": ["full" if own else "shared" for own in selects[:layers]],
        }
