"""Granite: Llama with constant factors on its embeddings, scores, residual updates and logits."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from outrider.layers.attention import AttentionShape
from outrider.layers.mlp import MLP
from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.block import FeedForward
from outrider.modeling.decoder import Decoder
from outrider.modeling.family import Config
from outrider.models.llama import Llama

Factor = Annotated[float, Meta(gt=0)]


class Granite(Llama, kw_only=True):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    gguf_architectures = ("granite",)
    defaults = {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    embedding_multiplier: Factor
    attention_multiplier: Factor
    residual_multiplier: Factor
    logits_scaling: Factor

    def declare(self, scope: Scope) -> Decoder:
        model = super().declare(scope)
        model.embedding_scale = self.embedding_multiplier
        model.logit_scale = 1 / self.logits_scaling
        return model

    def attention_shape(self, index: int) -> AttentionShape:
        return replace(
            super().attention_shape(index),
            score_scale=self.attention_multiplier,
            output_scale=self.residual_multiplier,
        )

    def feed_forward(self, layer: Scope, index: int) -> FeedForward:
        sizes, scale = (self.hidden_size, self.intermediate_size), self.residual_multiplier
        return MLP(layer / "mlp", *sizes, self.mlp_bias, self.activation, scale)

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        if not gguf.get("rope.scaling.finetuned", bool, True):  # llama.cpp's switch for it
            raise ValueError("Granite without RoPE is not supported")
        config = super().from_gguf(gguf)
        plain_scale = config["head_dim"] ** -0.5
        return config | {  # 0 stands for no factor
            "embedding_multiplier": gguf.get("embedding_scale", float, 0.0) or 1.0,
            "attention_multiplier": gguf.get("attention.scale", float, 0.0) or plain_scale,
            "residual_multiplier": gguf.get("residual_scale", float, 0.0) or 1.0,
            "logits_scaling": gguf.get("logit_scale", float),
        }
