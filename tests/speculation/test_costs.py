"""A mixture of experts prices extra rows by the experts that they wake."""

import re
from random import Random
from statistics import mean

import pytest
from safetensors.torch import load_file

from outrider.speculation.costs import DENSE, CostCurve, Workload
from support import tiny_models
from support.planning import plan_for

SPARSE = Workload(routed_share=0.6, fraction_used=4 / 32)


@pytest.mark.parametrize("rows", [1, 2, 5, 30, 500])
def test_the_extra_work_is_that_of_the_experts_woken(rows):
    random = Random(rows)
    woken = mean(
        len({expert for _ in range(rows) for expert in random.sample(range(32), 4)})
        for _ in range(20_000 // rows)
    )
    assert SPARSE(rows) - DENSE(rows) == pytest.approx(0.6 * (woken / 4 - 1), rel=0.01, abs=1e-9)


def test_before_any_draft_has_run_it_seems_dearer_with_experts():
    dense, sparse = CostCurve(), CostCurve(SPARSE)
    for curve in (dense, sparse):
        curve.observe(1, 0.01)
    assert dense.seconds(1) == sparse.seconds(1) == pytest.approx(0.01)
    assert dense.seconds(4) < 0.013 and sparse.seconds(4) > 0.025


def test_two_sizes_give_the_whole_curve_of_a_machine_that_follows_the_work():
    curve = CostCurve(SPARSE)
    for rows in (2, 16):
        curve.observe(rows, 0.01 * SPARSE(rows))
    for rows in (1, 3, 8, 64):
        assert curve.seconds(rows) == pytest.approx(0.01 * SPARSE(rows))


def test_measurements_overrule_the_workload():
    curve = CostCurve(SPARSE)
    for rows in (1, 4):
        curve.observe(rows, 0.01)
    assert [curve.seconds(rows) for rows in (1, 2, 4)] == pytest.approx([0.01] * 3)


def test_a_dense_models_workload(llama):
    assert plan_for(llama).workload() == DENSE


def test_shared_experts_and_the_head_are_read_by_every_row(tmp_path):
    tensors = load_file(tiny_models.make("deepseek_v3", tmp_path) / "model.safetensors")

    def total(pattern):
        return sum(each.nbytes for name, each in tensors.items() if re.search(pattern, name))

    experts = total(r"\.experts\.")
    routed, always = experts * 3 / 8, total(r"\.layers\.|lm_head") - experts
    assert plan_for(tmp_path).workload() == pytest.approx((routed / (routed + always), 3 / 8))
