"""How much each layout of each matrix would change the model's predictions.

To second order, noise in a product raises the Kullback-Leibler divergence by half its variance
times the squared gradient of the log-probability of tokens that the model itself draws.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from outrider.calibration.budget import LAYOUTS, Losses
from outrider.calibration.layer import Layer, Member, Site
from outrider.calibration.moments import Moments
from outrider.calibration.shares import Share
from outrider.core.batch import Intermediates
from outrider.progress import milestones

GROUP_SIZES = sorted({layout.group_size for layout in LAYOUTS})


def predict_losses(loaders: Sequence[Callable[..., Layer]], passages: list[list[int]]) -> Losses:
    """Goes up the layers keeping their inputs, then down, running each again with gradients.
    Leaves out matrices that get no gradient, such as those that only rank tokens."""
    states: list[list[Intermediates]] = [[{} for _ in passages]]
    gradients: list[Tensor | None] = [None for _ in passages]
    losses: Losses = {}
    with milestones("Weighing matrices") as report:
        for done, load in enumerate(loaders[:-1], 1):
            states.append(list(map(load().run, passages, states[-1])))
            report(done / len(loaders) / 5, f"{done} layers up")
        for done, load in enumerate(reversed(loaders), 1):
            losses |= _layer_losses(load(gradients=True), passages, states.pop(), gradients)
            report((1 + 4 * done / len(loaders)) / 5, f"{done} layers down")
    return losses


@torch.enable_grad()
def _layer_losses(
    layer: Layer,
    passages: list[list[int]],
    states: list[Intermediates],
    gradients: list[Tensor | None],
) -> Losses:
    """Also moves `gradients` from the layer's outputs to its inputs."""
    generator = torch.Generator().manual_seed(0)
    for number, (tokens, state) in enumerate(zip(passages, states)):
        hidden = state["hidden"].requires_grad_() if state else None
        _backward(layer.run(tokens, state, score=True), gradients[number], generator)
        gradients[number] = None if hidden is None else hidden.grad
    return dict(pair for site in layer.sites for pair in _site_losses(site).items())


def _backward(result: Intermediates, gradient: Tensor | None, generator: torch.Generator) -> None:
    if (logits := result.get("logits")) is not None:
        drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
        cross_entropy(logits, drawn[:, 0], reduction="sum").backward()
    elif result["hidden"].requires_grad:
        result["hidden"].backward(gradient)


def _site_losses(site: Site) -> Losses:
    members = [x for x in site.members if x.seen.taps and x.seen.taps[0].grad is not None]
    if not members:
        return {}
    moments = Moments([member.seen.inputs for member in members])
    relief = moments.pooled_factors().relief
    losses: Losses = {}
    for share in site.shares:
        by_member = torch.stack([_losses(each, share, moments, relief) for each in members])
        losses[share] = dict(zip(LAYOUTS, by_member.sum(0).tolist()))
    return losses


def _losses(member: Member, share: Share, moments: Moments, relief: float) -> Tensor:
    """For each layout. Rounding to a step s adds a variance of s^2 / 12. Backends also round the
    inputs to 8 bits, in the same groups as the weights, and nothing makes up for that."""
    weights, x = member.weights(share), moments.clipped(torch.cat(member.seen.inputs))
    gradients = torch.cat([tap.grad for tap in member.seen.taps if tap.grad is not None])
    squares = gradients[:, share.rows.start : share.rows.stop].square()  # [tokens, outputs]
    by_output, by_token = x.square().sum(1) @ squares, squares @ weights.square().sum(1)
    of_weights = {size: relief * by_output @ _squared_ranges(weights, size) for size in GROUP_SIZES}
    of_inputs = {size: by_token @ _squared_ranges(x, size) for size in GROUP_SIZES}
    variances = [
        of_weights[each.group_size] / 4 ** (each.bits - 1) + of_inputs[each.group_size] / 4**7
        for each in LAYOUTS
    ]
    return torch.stack(variances) / 24


def _squared_ranges(rows: Tensor, size: int) -> Tensor:
    """The mean, over each row's groups, of their largest square."""
    groups = pad(rows.abs(), (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
    return groups.amax(-1).square().mean(1)
