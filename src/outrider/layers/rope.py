"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor


class RopeSettings(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    rope_type: Literal[
        "default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"
    ] = "default"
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
    attn_factor: float = 1.0  # on the usual gain, which attention_factor replaces
    llama_4_scaling_beta: float | None = None
    # longrope
    short_factor: list[float] = []
    long_factor: list[float] = []


class Rope:
    table: Tensor  # [position, cosines then sines]
    position_gains: Tensor | None = None  # on queries

    def __init__(
        self, settings: RopeSettings, head_size: int, max_positions: int, lead: int = 0
    ) -> None:
        """With `lead`, every position is taken for one that is so much later."""
        self._settings, self._lead = settings, lead
        share = 1 if settings.rope_type == "proportional" else settings.partial_rotary_factor
        self._size = int(head_size * share)
        counts = {len(settings.short_factor), len(settings.long_factor)} - {self._size // 2}
        if settings.rope_type == "longrope" and counts:
            raise ValueError(
                f"the RoPE scaling has {min(counts)} factors for {self._size // 2} frequencies"
            )
        self._trained = settings.original_max_position_embeddings or max_positions
        self._factor = settings.factor or max_positions / self._trained
        # "dynamic" gains nothing: past the trained length it would re-rotate cached keys.
        stretched = self._trained * self._factor if settings.rope_type in ("linear", "yarn") else 0
        self.max_context = max(max_positions, int(stretched))
        # longrope's long factors change short texts too, so they have to be asked for.
        is_long = settings.rope_type == "longrope"
        self.default_context = self._trained if is_long else self.max_context

    @classmethod
    def none(cls, max_positions: int) -> "Rope":
        """For a model with no position embeddings. It only sets the context length."""
        return cls(RopeSettings(rope_theta=1e4), 0, max_positions)

    @property
    def score_gain(self) -> float:
        """DeepSeek's correction of attention scores for a stretched context."""
        stretched = self._settings.rope_type != "default"
        return self._yarn_magnitude(self._settings.mscale_all_dim or 0) ** 2 if stretched else 1.0

    def tabulate(self, context: int, device: torch.device) -> None:
        frequencies, gain = self._frequencies(context)
        # Models are trained on float32 angles. Their cosines are taken in float64, so that stages
        # on different machines round to the same table.
        positions = torch.arange(context, dtype=torch.float32) + self._lead
        table = torch.empty(context, self._size, dtype=torch.float32)
        for some, rows in zip(positions.split(4096), table.split(4096)):
            angles = (some[:, None] * frequencies).double()
            rows[:] = torch.cat([angles.cos(), angles.sin()], dim=1) * gain
        self.table = table.to(device)
        if beta := self._settings.llama_4_scaling_beta:
            self.position_gains = (
                (1 + beta * (positions // self._trained).double().log1p()).float().to(device)
            )

    def _frequencies(self, context: int) -> tuple[Tensor, float]:
        """Radians per position for each pair of dimensions, and a gain on queries and keys."""
        settings, factor = self._settings, self._factor
        pairs = torch.arange(self._size // 2, dtype=torch.float32)
        plain = 1 / settings.rope_theta ** (2 * pairs / self._size)
        match settings.rope_type:
            case "linear":
                return plain / factor, 1.0
            case "proportional":  # the pairs span the whole head, and the slower ones stand still
                turning = pairs < int(settings.partial_rotary_factor * self._size // 2)
                return plain * turning / (settings.factor or 1), 1.0
            case "llama3":
                turns = plain * self._trained / math.tau
                kept = _ramp(turns, settings.low_freq_factor, settings.high_freq_factor)
                return torch.lerp(plain / factor, plain, kept), 1.0
            case "yarn":
                slowed = _ramp(pairs, *self._yarn_bounds())
                gain = settings.attention_factor or self._yarn_gain() * settings.attn_factor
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
        settings = self._settings
        if settings.mscale and settings.mscale_all_dim:
            return self._yarn_magnitude(settings.mscale) / self._yarn_magnitude(
                settings.mscale_all_dim
            )
        return self._yarn_magnitude(1)

    def _yarn_magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self._factor, 1))


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 1e-3)).clamp(0, 1)
