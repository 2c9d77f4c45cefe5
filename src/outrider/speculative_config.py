"""The keys of the `speculative_config` option."""

from typing import Annotated, Literal

from msgspec import Meta

from outrider.validation import Settings

Quantization = Literal["int8", "int4"]


class SpeculativeConfig(Settings, kw_only=True):
    method: Literal["ngram", "draft_model"]
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=64)] = 7
    adaptive: bool = True
    run_ahead: bool = True
    quantization: Quantization | None = None  # the target's, if unset
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "draft_model" and self.model is None:
            raise ValueError("speculative_config: the method 'draft_model' needs a 'model'")
        if self.method == "ngram" and (self.model or self.revision or self.quantization):
            raise ValueError(
                "speculative_config: the method 'ngram' uses no model; "
                "remove 'model', 'revision' and 'quantization'"
            )
        if not self.lookup_sizes:
            raise ValueError("speculative_config: prompt_lookup_min is over prompt_lookup_max")

    @property
    def lookup_sizes(self) -> range:
        shortest = self.prompt_lookup_min or 1
        return range(shortest, (self.prompt_lookup_max or max(shortest, 4)) + 1)
