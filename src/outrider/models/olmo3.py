"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth's RoPE is stretched."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.block import PostNormBlock
from outrider.modeling.decoder import Layer
from outrider.modeling.family import Config
from outrider.models.local_global import FULL, SLIDING, LocalGlobal
from outrider.models.olmo2 import Olmo2


class Olmo3(LocalGlobal, kw_only=True):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    gguf_architectures = Olmo2.gguf_architectures
    gguf_names = Olmo2.gguf_names
    period = 4
    rope_defaults = {FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 5e5}}
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "num_key_value_heads": None}

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="all heads")

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        parts = self.mixer(scope, rope, index), self.feed_forward(scope, index)
        return PostNormBlock(self, scope, *parts, pre_norms=False)

    @classmethod
    def sliding_rope(cls, config: Config, full: Config) -> Config:
        return {key: full[key] for key in full.keys() & {"rope_theta"}}

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        return gguf.count("attention.sliding_window") > 0

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        ropes = config["rope_parameters"]
        ropes[SLIDING]["rope_theta"] = ropes[FULL]["rope_theta"]
        return config
