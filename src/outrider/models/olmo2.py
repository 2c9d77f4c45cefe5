"""OLMo 2: only the parts' outputs are normed, and queries and keys over all heads."""

from dataclasses import replace

from outrider.layers.attention import AttentionShape
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.modeling.block import GGUF_POST_NORMS, PostNormBlock
from outrider.modeling.decoder import Layer
from outrider.models.llama import Llama


class Olmo2(Llama, kw_only=True):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    gguf_architectures = ("olmo2",)
    gguf_names = Llama.gguf_names | GGUF_POST_NORMS
    gguf_interleaves_rope = False
    defaults = {"rms_norm_eps": 1e-5}

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(super().attention_shape(index), qk_norm="all heads")

    def block(self, scope: Scope, rope: Rope, index: int) -> Layer:
        parts = self.mixer(scope, rope, index), self.feed_forward(scope, index)
        return PostNormBlock(self, scope, *parts, pre_norms=False)
