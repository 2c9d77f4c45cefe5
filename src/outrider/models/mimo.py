"""MiMo-7B: Qwen2, with draft layers that are not run, for want of an oracle."""

from outrider.loading.index import Index
from outrider.models.qwen2 import Qwen2


class MiMo(Qwen2, kw_only=True):
    model_type = "mimo"
    architecture = "MiMoForCausalLM"

    def adapt_safetensors(self, index: Index) -> Index:
        return index.replaced({r"^model\.mtp_layers\.": "mtp."})
