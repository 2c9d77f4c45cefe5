"""The second moments of a matrix's inputs, H. An error e in a row of weights costs e H e'."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Inputs are rounded in blocks, each of which is whole groups in any layout.
BLOCK = 64
# A passage's first token can have inputs a thousand times the others', and would drown them out.
LONGEST_ROW = 10  # times the median length
# An expert counts its layer's inputs as this many tokens of its own for each of its inputs.
PRIOR_TOKENS = 0.25
# Correlations are off by about sqrt(inputs / tokens), so the diagonal grows with that ratio.
SHRINKAGE, DAMPING = 0.5, 0.01
ROWS_AT_A_TIME = 4096


class Factors(NamedTuple):
    """H = U diag(costs) U', with the inputs padded to whole blocks and put in `order`."""

    order: Tensor
    feedback: Tensor  # U', which is unit lower triangular
    costs: Tensor  # of an error in each weight, once later weights have made up for it
    relief: float  # their sum over the trace of H: what is left of plain rounding's error


class Moments:
    """For one matrix, or for a layer's experts, of which some may have seen few tokens or none."""

    def __init__(self, inputs_by_member: list[list[Tensor]]) -> None:
        self._inputs = inputs_by_member
        pieces = [piece for inputs in inputs_by_member for piece in inputs]
        self._width = pieces[0].shape[1]
        lengths = torch.cat([piece.norm(dim=1) for piece in pieces])
        if not lengths.isfinite().all():
            raise ValueError("the model's activations are not finite; are its weights sound?")
        self._longest = LONGEST_ROW * float(lengths.median()) or torch.inf
        self._prior = None
        if len(inputs_by_member) > 1:
            stride = -(-len(lengths) // (8 * self._width))
            self._prior = self._sum([piece[::stride] for piece in pieces])

    def clipped(self, x: Tensor) -> Tensor:
        return x * (self._longest / x.norm(dim=1, keepdim=True).clamp(min=1e-30)).clamp(max=1)

    def factors(self, member: int) -> Factors:
        total, tokens = self._sum(self._inputs[member])
        if self._prior:
            (prior, count), extra = self._prior, PRIOR_TOKENS * self._width
            total, tokens = total + prior * (extra / count), tokens + extra
        return _factorize(total, tokens)

    def pooled_factors(self) -> Factors:
        return _factorize(*self._prior) if self._prior else self.factors(0)

    def _sum(self, pieces: list[Tensor]) -> tuple[Tensor, float]:
        """Of x'x, and the number of rows. It is symmetric, so the lower bands are copies."""
        total, step = torch.zeros(self._width, self._width), max(256, self._width // 8)
        bands = [slice(start, start + step) for start in range(0, self._width, step)]
        for rows in torch.cat(pieces).split(ROWS_AT_A_TIME) if pieces else ():
            x = self.clipped(rows)
            for band in bands:
                total[band, band.start :].addmm_(x[:, band].T, x[:, band.start :])
        for band in bands:
            total[band.stop :, band] = total[band, band.stop :].T
        return total, sum(map(len, pieces))


def _factorize(total: Tensor, tokens: float) -> Factors:
    width, energies = len(total), total.diagonal()
    moments = pad(total, (0, -width % BLOCK) * 2)
    order = _order(moments.diagonal())
    diagonal = moments.diagonal().mul_(1 + DAMPING + SHRINKAGE * width / tokens)
    diagonal += DAMPING * float(energies.mean()) or 1  # an input may always be zero
    # Reversing the order on both sides turns Cholesky's lower triangle into an upper one.
    backwards = order.flip(0)
    moments = moments.index_select(0, backwards).index_select(1, backwards)
    upper = torch.linalg.cholesky(moments).flip(0, 1)
    costs = upper.diagonal().square()
    relief = float(costs.sum() / diagonal.sum())
    return Factors(order, (upper / upper.diagonal()).T.contiguous(), costs, relief)


def _order(energies: Tensor) -> Tensor:
    """The largest inputs go first, while most weights are left to make up for their errors. Blocks
    stay whole, so that their scales can be chosen when their turn comes."""
    sizes, within = energies.view(-1, BLOCK).sort(descending=True, stable=True)
    blocks = sizes[:, 0].argsort(descending=True, stable=True)
    return (within[blocks] + BLOCK * blocks[:, None]).flatten()
