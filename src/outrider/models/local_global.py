"""Not a family: the base of those whose sliding and full layers each have a RoPE of their own."""

from typing import ClassVar, Literal

from outrider.layers.rope import Rope, RopeSettings
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.modeling.family import Config
from outrider.models.mistral import Mistral

LayerType = Literal["full_attention", "sliding_attention"]
FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"


def periodic(config: Config, period: int) -> list[LayerType]:
    """The last layer of each period sees the whole context."""
    usual = [SLIDING if (n + 1) % period else FULL for n in range(config["num_hidden_layers"])]
    return config.get("layer_types") or usual


def settings_of(config: Config, kind: LayerType, *known: str) -> Config:
    """What transformers' `per_layer_config` says of the layers of one type."""
    given = {int(index): each for index, each in config["per_layer_config"].items()}
    own = [given.get(n, {}) for n, each in enumerate(config["layer_types"]) if each == kind]
    if any(each != own[0] or each.keys() - known for each in own):
        raise ValueError(f"config.json: per_layer_config may only set {known} for all {kind} alike")
    return own[0] if own else {}


class LocalGlobal(Mistral, kw_only=True):
    gguf_interleaves_rope = False
    period: ClassVar[int]  # if the config gives no layer_types
    rope_defaults: ClassVar[dict[LayerType, Config]]

    layer_types: list[LayerType]
    rope_parameters: dict[LayerType, RopeSettings]  # type: ignore[assignment]

    def ropes(self, lead: int = 0) -> list[Rope]:
        kinds, length = self.layer_types, self.max_position_embeddings
        sizes = {kind: self.attention_shape(kinds.index(kind)).head_size for kind in set(kinds)}
        ropes = {x: Rope(self.rope_parameters[x], size, length, lead) for x, size in sizes.items()}
        return [ropes[kind] for kind in kinds]

    @classmethod
    def complete(cls, config: Config) -> Config:
        """Settings for RoPE that name no type are those of the full layers."""
        given = config["rope_parameters"]
        flat = {key: value for key, value in given.items() if key not in (FULL, SLIDING)}
        older = {FULL: flat, SLIDING: cls.sliding_rope(config, flat)}
        ropes = {
            kind: usual
            | (given.get(kind) or {})
            | (older[kind] if kind == FULL or kind not in given else {})
            for kind, usual in cls.rope_defaults.items()
        }
        kinds = periodic(config, cls.period)
        return super().complete(config) | {"rope_parameters": ropes, "layer_types": kinds}

    @classmethod
    def sliding_rope(cls, config: Config, full: Config) -> Config:
        """From the keys of a config that has no set for each type."""
        return {}

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        return True

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        config = super().from_gguf(gguf)
        sliding = {"rope_theta": gguf.get("rope.freq_base_swa", float, 1e4)}
        return config | {
            "layer_types": gguf.layer_types(cls.period),
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding},
        }
