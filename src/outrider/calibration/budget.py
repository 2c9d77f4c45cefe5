"""Gives the bytes to the matrices that do most with them."""

from outrider.calibration.layer import Share
from outrider.quant.layouts import Layout

# From the cheapest up. Wider groups on some matrices pay for a fifth bit on others.
LAYOUTS = (Layout(4, 64), Layout(4, 32), Layout(5, 32), Layout(6, 16), Layout(8, 32))
# The calibrated matrices together may be this much larger than plainly quantised ones.
ALLOWANCE = 1.03

Losses = dict[Share, list[float]]  # for each of the layouts


def allot(losses: Losses, plain: Layout) -> dict[Share, Layout]:
    """Starts from the cheapest layout, and keeps taking the step that gains most for its bytes."""
    chosen = dict.fromkeys(losses, 0)
    spare = ALLOWANCE * plain.bytes_per_weight - LAYOUTS[0].bytes_per_weight
    spare *= sum(share.num_weights for share in losses)

    def price(share: Share, index: int) -> float:
        now, then = LAYOUTS[chosen[share]], LAYOUTS[index]
        return share.num_weights * (then.bytes_per_weight - now.bytes_per_weight)

    def worth(step: tuple[Share, int]) -> float:
        share, index = step
        return (losses[share][chosen[share]] - losses[share][index]) / price(share, index)

    while steps := [
        (share, index)
        for share, now in chosen.items()
        for index in range(now + 1, len(LAYOUTS))
        if price(share, index) <= spare
    ]:
        share, index = max(steps, key=worth)
        spare -= price(share, index)
        chosen[share] = index
    return {share: LAYOUTS[index] for share, index in chosen.items()}
