"""Rounding one matrix, and sharing out bytes."""

import pytest
import torch
from torch.testing import assert_close

from outrider.calibration.budget import ALLOWANCE, LAYOUTS, allot
from outrider.calibration.moments import Moments
from outrider.calibration.rounding import round_matrix
from outrider.calibration.shares import Share
from outrider.quant.layouts import INTEGER_LAYOUTS, Layout
from outrider.quant.quantize import quantize

PLAIN = Layout(4, 32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated(tokens, width):
    """Inputs to calibrate on, and as many to check on."""
    mixing = torch.randn(width, width) * torch.logspace(0, -2, width)[:, None]
    return torch.randn(2, tokens, width) @ mixing


def error(weight, rounded, x):
    return float((x @ (weight - rounded.dequantize()).T).square().mean())


def rounded_for(weight, x, layout=PLAIN):
    return round_matrix(weight, Moments([[x]]).factors(0), layout)


@pytest.mark.parametrize("width", [128, 72, 20])
@pytest.mark.parametrize("layout", [PLAIN, Layout(5, 32), Layout(8, 64)], ids=str)
def test_it_beats_plain_rounding_on_other_inputs(layout, width):
    weight, (seen, unseen) = torch.randn(48, width), correlated(2000, width)
    rounded, plain = rounded_for(weight, seen, layout), quantize(weight, layout.bits)
    assert (rounded.layout, rounded.shape, rounded.order) == (layout, weight.shape, None)
    assert int(rounded.codes.max()) < 2**layout.bits
    assert error(weight, rounded, unseen) < 0.6 * error(weight, plain, unseen)


def test_each_layout_runs_and_is_closer_than_the_one_before():
    weight, (seen, unseen) = torch.randn(48, 200), correlated(2000, 200)
    errors = [error(weight, rounded_for(weight, seen, each), unseen) for each in LAYOUTS]
    assert errors == sorted(errors, reverse=True)
    assert all(each[:2] in INTEGER_LAYOUTS for each in LAYOUTS)


@pytest.mark.parametrize("tokens", [0, 1, 10])
def test_an_expert_with_few_tokens_learns_from_the_others(tokens):
    weight, (seen, unseen) = torch.randn(48, 128), correlated(2000, 128)
    moments = Moments([[seen[tokens:]], [seen[:tokens]] if tokens else []])
    rounded = round_matrix(weight, moments.factors(1), PLAIN)
    assert error(weight, rounded, unseen) < 0.8 * error(weight, quantize(weight, 4), unseen)


def test_one_huge_token_does_not_drown_the_others():
    weight, (seen, unseen) = torch.randn(48, 128), correlated(2000, 128)
    seen[0] *= 10_000
    calibrated = error(weight, rounded_for(weight, seen), unseen)
    assert calibrated < 0.6 * error(weight, quantize(weight, 4), unseen)


def test_zero_weights_stay_zero_and_zero_inputs_give_plain_rounding():
    weight, x = torch.randn(48, 128), torch.randn(500, 128)
    weight[3] = 0
    rounded = rounded_for(weight, torch.zeros_like(x))
    assert_close(rounded.dequantize()[3], weight[3], rtol=0, atol=0)
    assert error(weight, rounded, x) == pytest.approx(error(weight, quantize(weight, 4), x), 0.02)


def test_activations_that_overflow_are_refused():
    with pytest.raises(ValueError, match="activations are not finite"):
        Moments([[torch.full((4, 64), torch.inf)]])


def losses_of(importance):
    return dict(zip(LAYOUTS, [importance * each for each in (1.2, 1, 1 / 4, 1 / 20, 1 / 256)]))


def test_a_narrow_matrix_is_not_given_groups_that_it_cannot_fill():
    narrow = Share("narrow", range(64), 1, 32)
    assert allot({narrow: losses_of(1)}, PLAIN) == {narrow: PLAIN}


def test_bytes_go_to_the_matrices_that_need_them_and_stay_within_the_allowance():
    shares = [Share(str(number), range(64), 1, 64) for number in range(20)]
    losses = {share: losses_of(1.3 ** int(share.name)) for share in shares}
    layouts = (PLAIN, *allot(losses, PLAIN).values())
    plain, *sizes = (layout.block_bytes / layout.group_size for layout in layouts)
    assert sizes == sorted(sizes) and sizes[0] < plain < sizes[-1]
    assert 1 < sum(sizes) / len(sizes) / plain <= ALLOWANCE
