"""The keys of the `speculative_config` option."""

from typing import Annotated, Literal

from msgspec import Meta

from outrider.validation import Settings

Quantization = Literal["int8", "int4"]


class SpeculativeConfig(Settings, kw_only=True):
    method: Literal["auto", "ngram", "suffix", "draft_model", "eagle3", "mtp", "dflash", "dspark"]
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=64)] = 7
    adaptive: bool = True
    run_ahead: bool = True
    own_stage: bool = False  # the first stage has the draft model, and none of the target's layers
    cpu_only: bool = False  # with any other backend, there is then no drafter
    quantization: Quantization | None = None  # the target's, if unset
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # the layers whose inputs it reads

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method in ("draft_model", "eagle3", "dflash") and self.model is None:
            raise ValueError(f"speculative_config: the method {self.method!r} needs a 'model'")
        if self.method != "eagle3" and self.eagle_aux_hidden_state_layer_ids:
            raise ValueError(
                "speculative_config: only 'eagle3' takes eagle_aux_hidden_state_layer_ids"
            )
        if self.method in ("auto", "ngram", "suffix") and (
            self.model or self.revision or self.quantization
        ):
            raise ValueError(
                f"speculative_config: the method {self.method!r} uses no model; "
                "remove 'model', 'revision' and 'quantization'"
            )
        if self.revision and not self.model:
            raise ValueError(
                "speculative_config: 'revision' is that of a 'model', and there is none"
            )
        if not self.lookup_sizes:
            raise ValueError("speculative_config: prompt_lookup_min is over prompt_lookup_max")

    @property
    def lookup_sizes(self) -> range:
        shortest = self.prompt_lookup_min or 1
        return range(shortest, (self.prompt_lookup_max or max(shortest, 4)) + 1)
