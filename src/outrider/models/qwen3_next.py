"""Qwen3-Next: Qwen3.5's forerunner, which stores its recurrent projections by key head."""

from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.index import Index
from outrider.modeling.block import FeedForward
from outrider.modeling.family import Config
from outrider.models.qwen3_5 import Qwen3_5
from outrider.models.qwen3_5_moe import Qwen3_5Moe
from outrider.validation import Positive


class Qwen3Next(Qwen3_5Moe, kw_only=True):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    gguf_architectures = ("qwen3next",)
    gguf_names = Qwen3_5Moe.gguf_names | {
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
    }
    defaults = {"num_experts": 512, "num_experts_per_tok": 10, "decoder_sparse_step": 1}

    decoder_sparse_step: Positive
    mlp_only_layers: list[int]

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        is_sparse = (
            index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0
        )
        if is_sparse or index >= self.num_hidden_layers:
            return super().feed_forward(layer, index)
        return Qwen3_5.feed_forward(self, layer, index)

    def adapt(self, index: Index) -> Index:
        groups, key = self.linear_num_key_heads, self.linear_key_head_dim
        heads = self.linear_num_value_heads // groups
        values = heads * self.linear_value_head_dim
        index = index.split(
            "in_proj_qkvz", groups, q_proj=key, k_proj=key, v_proj=values, in_proj_z=values
        )
        return super().adapt(index.split("in_proj_ba", groups, in_proj_b=heads, in_proj_a=heads))

    @classmethod
    def complete(cls, config: Config) -> Config:
        return super().complete(config) | {"mlp_only_layers": config.get("mlp_only_layers") or []}

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        return super().from_gguf(gguf) | {"linear_heads_tiled": False}
