"""The layers of most block heads: Qwen3's, in DFlash2 with a short convolution around each part."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.attention import Attention
from outrider.layers.rope import Rope
from outrider.layers.scope import Scope
from outrider.layers.weights import RMSNorm
from outrider.modeling.block_head import Backbone, BlockConfig
from outrider.models.qwen3 import Qwen3
from outrider.ops.interface import Ops
from outrider.validation import parse

Part = Callable[[Tensor, RMSNorm | None, Tensor | None], Tensor]  # from x, a norm and a residual


class DFlashLayers(Backbone):
    def __init__(self, config: BlockConfig, scope: Scope) -> None:
        family = parse(config.layer or {}, Qwen3, "config.json")
        self.rope, self.epsilon = family.rope(), family.rms_norm_eps
        self.layers = [
            DFlashLayer(config, family, self.rope, scope / f"layers.{index}", index)
            for index in range(config.num_layers)
        ]


class DFlashLayer:
    def __init__(
        self, config: BlockConfig, family: Qwen3, rope: Rope, scope: Scope, index: int
    ) -> None:
        shape, width = family.attention_shape(index), family.hidden_size
        is_causal = bool(shape.window) if config.is_causal is None else config.is_causal
        shape = replace(shape, whole_span=not is_causal, output_scale=config.attention_value_scale)
        if shape.window and config.is_anchored:
            shape = replace(shape, window=shape.window + 1, anchored=True)
        self._attention = Attention(scope / "self_attn", rope, shape, width)
        self._mlp = family.feed_forward(scope, index)
        self._norms = [
            scope.norm(name, width, family.rms_norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        ]
        self._filters = [
            DynamicConvolution(scope / name, config, width) if config.conv_kernel_size else None
            for name in ("attention_conv", "mlp_conv")
        ]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, carried: Intermediates) -> Tensor:
        parts: list[Part] = [
            lambda x, norm, residual: self._attention(ops, x, norm, residual, batch, carried),
            lambda x, norm, residual: self._mlp(ops, x, norm, residual, batch),
        ]
        for part, norm, around in zip(parts, self._norms, self._filters):
            x = ops.add(x, around(ops, part, norm(ops, x))) if around else part(x, norm, x)
        return x

    def remember(self, ops: Ops, context: Tensor, batch: Batch) -> None:
        self._attention.store(ops, context, None, batch)


class DynamicConvolution:
    """It filters what goes into a part and what comes out, with taps that follow from the input.
    A block has so few rows that this needs no kernel."""

    def __init__(self, scope: Scope, config: BlockConfig, width: int) -> None:
        self._taps, self._block = config.conv_kernel_size, config.block_size
        self._groups, rest = divmod(width, config.conv_group_size)
        if rest:
            raise ValueError(f"conv_group_size does not divide the hidden size of {width}")
        self._base = scope.table("base_kernel", 2, self._taps, width)
        self._project = scope.linear(
            width, "sensitive", kernel_projection=2 * self._taps * self._groups
        )

    def __call__(self, ops: Ops, part: Part, x: Tensor) -> Tensor:
        changes = self._project(ops, x)
        ops.host(partial(self._filter, 0), x, changes)
        y = part(x, None, None)
        ops.host(partial(self._filter, 1), y, changes)
        return y

    def _filter(self, side: int, x: Tensor, changes: Tensor) -> None:
        taps = self._base.values[side].view(self._taps, self._groups, -1)
        taps = taps + changes.view(len(x), 2, self._taps, self._groups, 1)[:, side]
        place = torch.arange(len(x), device=x.device)[:, None] % self._block
        earlier = [x.roll(back, 0).where(place >= back, 0) for back in range(self._taps)]
        x.copy_((taps.flatten(2) * torch.stack(earlier, 1)).sum(1))
