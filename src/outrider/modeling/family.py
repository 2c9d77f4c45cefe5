"""What a file in models/ defines. docs/extending.md walks through one."""

from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from outrider.layers.scope import Scope
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.loading.gguf.names import GgufNames
from outrider.loading.index import Index
from outrider.validation import Positive

if TYPE_CHECKING:
    from outrider.modeling.block_head import Backbone
    from outrider.modeling.decoder import Decoder
    from outrider.modeling.draft_head import DraftHead

Config = dict[str, Any]
Names = tuple[str, ...]


class Family(msgspec.Struct, kw_only=True):
    """The fields are the keys of config.json that the maths depends on. They name the model in a
    KV store, so a field that is added later needs a default that keeps the maths as it was,
    and a released field never gains, loses or changes one."""

    architecture: ClassVar[str]
    # These three say which checkpoints are the family's, so a subclass does not inherit them.
    model_type: ClassVar[str]
    other_types: ClassVar[Names] = ()  # with the same maths, as multimodal models have
    gguf_architectures: ClassVar[Names] = ()

    # These four are about config.json, and a subclass adds to its bases'.
    aliases: ClassVar[dict[str, str]] = {}  # from another spelling of a key to the family's
    defaults: ClassVar[Config] = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6}
    assumed: ClassVar[Config] = {}  # keys that the maths takes to have these values
    other_keys: ClassVar[str] = ""  # that `complete` reads, or that change nothing

    gguf_names: ClassVar[GgufNames] = {}
    is_drafter: ClassVar[bool] = False  # it has only `declare_mtp`, for another family's model
    int8_cache_caveat: ClassVar[str | None] = None

    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Positive
    max_position_embeddings: Positive
    rms_norm_eps: float
    tie_word_embeddings: bool

    def declare(self, scope: Scope) -> "Decoder":
        raise NotImplementedError

    def declare_mtp(self, target: "Decoder") -> "DraftHead | None":
        """The drafter that its checkpoints come with."""
        return None

    def declare_backbone(self, scope: Scope, layers: int) -> "Backbone | None":
        """For a block head that is made of the family's own layers."""
        return None

    @classmethod
    def complete(cls, config: Config) -> Config:
        """Adds what follows from other keys. `defaults` are in, but for those of RoPE."""
        return config

    @classmethod
    def doubt(cls, config: Config) -> str | None:
        """About sizes that are worked out from the config alone."""
        return None

    def adapt(self, index: Index) -> Index:
        """From the tensors that a checkpoint stores to those that the layers declare."""
        return index

    def adapt_safetensors(self, index: Index) -> Index:
        """What GGUF's converter has done already. `adapt` follows."""
        return index

    @classmethod
    def claims_gguf(cls, gguf: GgufMetadata) -> bool:
        """For families that share a GGUF architecture. A subclass is asked before its base."""
        return True

    @classmethod
    def from_gguf(cls, gguf: GgufMetadata) -> Config:
        """The config.json that the file was converted from."""
        return gguf.common()

    def adapt_gguf(self, index: Index) -> Index:
        """Undoes what the converter did besides renaming. `adapt` follows."""
        return index
