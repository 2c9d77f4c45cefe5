"""The registry of drafters, by their `method` in `speculative_config`."""

from contextlib import suppress
from typing import get_args

from outrider.config.speculative import SpeculativeConfig
from outrider.loading.repository import Repository
from outrider.speculation.block import DFlash, DSpark
from outrider.speculation.draft_model import DraftModel
from outrider.speculation.eagle3 import Eagle3
from outrider.speculation.head_files import kind_of_head
from outrider.speculation.method import Target
from outrider.speculation.mtp import Mtp
from outrider.speculation.ngram import Ngram
from outrider.speculation.suffix import Suffix

AnyMethod = Ngram | Suffix | DraftModel | Eagle3 | Mtp | DFlash | DSpark

METHODS: dict[str, type[AnyMethod]] = {
    each.__struct_config__.tag: each for each in get_args(AnyMethod)
}


def open_method(config: SpeculativeConfig, target: Target) -> AnyMethod:
    """`auto` takes the checkpoint's own head, if there is one. Not with a KV store, though, whose
    entries from before would lack the head's rows."""
    if config.method == "draft_model" and config.model:  # which a config with no method implies
        kind = kind_of_head(Repository(config.model, config.revision))
        return METHODS[kind or config.method].open(config, target)
    if config.method != "auto":
        return METHODS[config.method].open(config, target)
    if not target.options.kv_transfer_config and target.options.load_format != "dummy":
        for method in (DSpark, Mtp):
            with suppress(ValueError):
                head = method.open(config, target)
                # The last node may lack a file that lies beside the model here.
                if not (isinstance(head, Mtp) and head.is_beside and target.options.num_nodes > 1):
                    return head
    return Suffix()
