"""Gives the bytes to the matrices that do most with them."""

from itertools import product

from outrider.calibration.shares import Share
from outrider.quant.layouts import Layout

# Wider groups on some matrices pay for a fifth bit on others.
LAYOUTS = (Layout(4, 64), Layout(4, 32), Layout(5, 32), Layout(6, 16), Layout(8, 32))
# The calibrated matrices together may be this much larger than plainly quantised ones.
ALLOWANCE = 1.03

Losses = dict[Share, dict[Layout, float]]


def allot(losses: Losses, plain: Layout) -> dict[Share, Layout]:
    """Starts from the cheapest layouts, and keeps taking the step that gains most for its bytes."""
    chosen = {share: min(LAYOUTS, key=share.num_bytes) for share in losses}
    spare = sum(ALLOWANCE * x.num_bytes(plain) - x.num_bytes(chosen[x]) for x in losses)

    def price(share: Share, layout: Layout) -> int:
        return share.num_bytes(layout) - share.num_bytes(chosen[share])

    def worth(step: tuple[Share, Layout]) -> float:
        share, layout = step
        return (losses[share][chosen[share]] - losses[share][layout]) / price(share, layout)

    while steps := [step for step in product(losses, LAYOUTS) if 0 < price(*step) <= spare]:
        share, layout = max(steps, key=worth)
        spare -= price(share, layout)
        chosen[share] = layout
    return chosen
