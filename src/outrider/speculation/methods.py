"""The registry of drafters, by their `method` in `speculative_config`."""

from contextlib import suppress
from typing import get_args

from outrider.config.speculative import SpeculativeConfig
from outrider.speculation.draft_model import DraftModel
from outrider.speculation.eagle3 import Eagle3
from outrider.speculation.method import Target
from outrider.speculation.mtp import Mtp
from outrider.speculation.ngram import Ngram
from outrider.speculation.suffix import Suffix

AnyMethod = Ngram | Suffix | DraftModel | Eagle3 | Mtp

METHODS: dict[str, type[AnyMethod]] = {
    each.__struct_config__.tag: each for each in get_args(AnyMethod)
}


def open_method(config: SpeculativeConfig, target: Target) -> AnyMethod:
    """`auto` takes the checkpoint's own head, if there is one. Not with a KV store, though, whose
    entries from before would lack the head's rows."""
    if config.method != "auto":
        return METHODS[config.method].open(config, target)
    if not target.options.kv_transfer_config and target.options.load_format != "dummy":
        with suppress(ValueError):
            return Mtp.open(config, target)
    return Suffix()
