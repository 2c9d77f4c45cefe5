"""The formulas that the reference ops are built from."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from outrider.ops.types import (
    Activation,
    Curve,
    HeadPart,
    HyperMix,
    Norm,
    Rotation,
    Routing,
    Softmax,
)

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "tanh": torch.tanh,
    "signed_root": lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
}


def activated(y: Tensor, activation: Activation) -> Tensor:
    gate, *up = map(_curved, y.chunk(1 + activation.gated, dim=-1), activation.curves)
    return gate * up[0] if up else gate


def _curved(x: Tensor, curve: Curve) -> Tensor:
    function, limit = curve
    if function in ("soft_cap", "situ"):
        return limit * (x / limit).tanh() * (x.sigmoid() if function == "situ" else 1)
    if function in ("identity", "plus_one"):
        return x.clamp(-limit, limit) + (function == "plus_one")
    return FUNCTIONS[function](x.clamp(max=limit))


def normalize(x: Tensor, norm: Norm | None, bias: Tensor | None = None) -> Tensor:
    """A bias makes it a LayerNorm."""
    if bias is not None:
        return normalize(x - x.mean(-1, keepdim=True), norm) + bias
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight


def weigh(dots: Tensor, softmax: Softmax, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weights for [..., heads, positions] products of queries and keys, and the log-sum-exp."""
    scores = dots * softmax.scale
    if softmax.soft_cap:
        scores = softmax.soft_cap * (scores / softmax.soft_cap).tanh()
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    if softmax.sinks is not None:
        scores = torch.cat([scores, softmax.sinks[:, None].expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1).masked_fill(scores == -torch.inf, 0)  # a query may see nothing
    return weights[..., : dots.shape[-1]], scores.logsumexp(-1)


def mix_logits(mix: HyperMix, part: int, columns: slice) -> Tensor:
    return mix.mix[:, columns] * mix.scale[part] + mix.base[columns]


def top(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def choose(scores: Tensor, routing: Routing) -> Tensor:
    if routing.groups > 1:
        groups = scores.unflatten(1, (routing.groups, -1))
        ranked = top(groups.topk(routing.ranked_by).values.sum(-1), routing.groups)
        dropped = ranked.argsort(-1) >= routing.groups_kept
        scores = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    return top(scores, routing.chosen)


def head_part(part: HeadPart, heads: int, positions: Tensor | None) -> Tensor:
    x = part.x.unflatten(1, (heads, -1))[..., part.columns]
    x = normalize(x, part.norm, part.bias)
    if positions is None:
        return x
    x = rotate(x, part.rotation, positions[:, None])
    return x if part.gains is None else x * part.gains[positions, None, None]


def rotate(x: Tensor, rotation: Rotation | None, positions: Tensor | int) -> Tensor:
    if rotation is None:
        return x
    turns = rotation.table[positions]
    cos, sin = turns.chunk(2, dim=-1)
    sin = -sin if rotation.inverse else sin
    before, turned, after = x.tensor_split([rotation.offset, rotation.offset + turns.shape[-1]], -1)
    a, b = (turned[..., 0::2], turned[..., 1::2]) if rotation.interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rotation.interleaved else -2)
    return torch.cat([before, pairs.flatten(-2), after], -1)
