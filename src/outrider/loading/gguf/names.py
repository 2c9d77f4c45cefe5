"""From GGUF's tensor names to those that a family declares, by that family's table."""

import re
from itertools import product

from outrider.loading.index import StoredTensor
from outrider.loading.views import SomeRows, View

# By GGUF's name of a layer's module, or of one tensor. A tuple stands for a stack of
# experts: the matrices that each has, one below the other, with {} for its number.
GgufNames = dict[str, str | tuple[str, ...]]

ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


DRAFT_NAMES: GgufNames = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
}


def shared_expert_names(block: str) -> GgufNames:
    return {f"ffn_{each}_shexp": f"{block}.{each}_proj" for each in ("gate", "up", "down")}


def expert_names(block: str, gate: str, up: str, down: str) -> GgufNames:
    gate, up, down = (f"{block}.experts.{{}}.{name}" for name in (gate, up, down))
    return {
        "ffn_gate_inp": f"{block}.gate",
        "ffn_gate_exps": (gate,),
        "ffn_up_exps": (up,),
        "ffn_down_exps": (down,),
        "ffn_gate_up_exps": (gate, up),
    }


def declared_tensors(
    stored: dict[str, StoredTensor], names: GgufNames
) -> tuple[dict[str, StoredTensor], dict[str, View]]:
    """A tensor that the table lacks keeps its name, by which it is then refused."""
    tensors, views = {}, {}
    for key, tensor in stored.items():
        layer = re.match(r"blk\.(\d+)\.", key)
        prefix, local = (f"model.layers.{layer[1]}.", key[layer.end() :]) if layer else ("", key)
        module, _, kind = local.rpartition(".")
        name = (names if layer else ENDS).get(module)
        stem, _, number = module.partition(".")
        if local in names:
            tensors[f"{prefix}{names[local]}"] = tensor
        elif isinstance(name, str):
            tensors[f"{prefix}{name}.{kind}"] = tensor
        elif (stack := names.get(f"{stem}_exps")) and number.isdigit():  # early files of Mixtral
            tensors[f"{prefix}{stack[0].format(number)}.{kind}"] = tensor
        elif name and (kind, len(tensor.shape)) in (("weight", 3), ("bias", 2)):
            tensors[prefix + local] = tensor
            (count, rows, *_), parts = tensor.shape, len(name)
            for expert, part in product(range(count), range(parts)):
                some = (SomeRows(part * rows // parts, rows),) if parts > 1 else ()
                declared = f"{prefix}{name[part].format(expert)}.{kind}"
                views[declared] = View(prefix + local, (expert, count), some)
        elif key not in ROPE_TENSORS:
            tensors[key] = tensor
    return tensors, views
