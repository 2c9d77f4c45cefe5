"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from typing import Literal

import msgspec
import torch
from torch import Tensor


class RopeSettings(msgspec.Struct):
    rope_theta: float
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    attention_factor: float | None = None
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    # longrope
    short_factor: list[float] = []
    long_factor: list[float] = []


class Rope:
    table: Tensor  # [position, cosines then sines]

    def __init__(self, settings: RopeSettings, head_size: int, max_positions: int) -> None:
        self._settings = settings
        self._size = int(head_size * settings.partial_rotary_factor)
        self._trained = settings.original_max_position_embeddings or max_positions
        self._factor = settings.factor or max_positions / self._trained
        # "dynamic" gains nothing: past the trained length it would re-rotate cached keys.
        stretched = self._trained * self._factor if settings.rope_type in ("linear", "yarn") else 0
        self.max_context = max(max_positions, int(stretched))
        # longrope's long factors change short texts too, so they have to be asked for.
        self.default_context = (
            self._trained if settings.rope_type == "longrope" else self.max_context
        )

    def tabulate(self, context: int, device: torch.device) -> None:
        frequencies, gain = self._frequencies(context)
        # Models are trained on float32 angles. Their cosines are taken in float64, so that stages
        # on different machines round to the same table.
        angles = torch.arange(context, dtype=torch.float32)[:, None] * frequencies
        pieces = [
            (torch.cat([piece.double().cos(), piece.double().sin()], dim=1) * gain).float()
            for piece in angles.split(4096)
        ]
        self.table = torch.cat(pieces).to(device)

    def _frequencies(self, context: int) -> tuple[Tensor, float]:
        """Radians per position for each pair of dimensions, and a gain on queries and keys."""
        settings, factor = self._settings, self._factor
        pairs = torch.arange(self._size // 2, dtype=torch.float32)
        plain = 1 / settings.rope_theta ** (2 * pairs / self._size)
        match settings.rope_type:
            case "linear":
                return plain / factor, 1.0
            case "llama3":
                turns = plain * self._trained / math.tau
                kept = _ramp(turns, settings.low_freq_factor, settings.high_freq_factor)
                return torch.lerp(plain / factor, plain, kept), 1.0
            case "yarn":
                slowed = _ramp(pairs, *self._yarn_bounds())
                gain = settings.attention_factor or self._yarn_gain()
                return torch.lerp(plain, plain / factor, slowed), gain
            case "longrope":
                factors = settings.long_factor if context > self._trained else settings.short_factor
                gain = math.sqrt(1 + math.log(max(factor, 1), self._trained))
                return plain / plain.new_tensor(factors), settings.attention_factor or gain
        return plain, 1.0

    def _yarn_bounds(self) -> tuple[float, float]:
        """The pairs that turn beta_fast and beta_slow times over the trained context."""
        settings = self._settings
        fast, slow = (
            self._size / 2 * math.log(self._trained / (turns * math.tau), settings.rope_theta)
            for turns in (settings.beta_fast or 32, settings.beta_slow or 1)
        )
        if settings.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        return max(fast, 0), min(slow, self._size - 1)

    def _yarn_gain(self) -> float:
        settings, growth = self._settings, 0.1 * math.log(max(self._factor, 1))
        if settings.mscale and settings.mscale_all_dim:
            return (1 + growth * settings.mscale) / (1 + growth * settings.mscale_all_dim)
        return 1 + growth


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 1e-3)).clamp(0, 1)
