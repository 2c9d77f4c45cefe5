"""The registry of drafters, by their `method` in `speculative_config`."""

from typing import get_args

from outrider.speculation.draft_model import DraftModel
from outrider.speculation.eagle3 import Eagle3
from outrider.speculation.mtp import Mtp
from outrider.speculation.ngram import Ngram

AnyMethod = Ngram | DraftModel | Eagle3 | Mtp

METHODS: dict[str, type[AnyMethod]] = {
    each.__struct_config__.tag: each for each in get_args(AnyMethod)
}
