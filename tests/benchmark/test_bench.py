"""`outrider bench` reports every figure. How large they are is for benchmarks/ to say."""

import json

from typer.testing import CliRunner

from outrider.cli import app
from support.helpers import draft_model


def bench(model, *arguments):
    small = ["--device", "cpu", "--repeats", 1, "--max-tokens", 20, "--concurrency", 3]
    command = ["bench", model, *small, *arguments]
    return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).stdout


def test_json_and_plot_for_a_speculative_pipeline(llama, tmp_path):
    drafter, chart = json.dumps(draft_model(llama, run_ahead=False)), tmp_path / "chart.png"
    report = json.loads(bench(llama, "-pp", 2, "-sc", drafter, "--json", "--plot", chart))
    assert report["acceptance_by_position"] == [1, 1, 1] and report["tokens_per_verification"] > 3.5
    assert list(report["step_seconds_by_rows"]) == ["1", "2", "3", "4", "6", "8", "16"]
    for phase in ("prefill", "decode", "concurrent"):
        assert report[phase]["tokens_per_second"] > 0 and report[phase]["first_token_seconds"] > 0
    assert [0 < share < 1 for share in report["decode"]["stage_busy_share"]] == [True, True]
    assert min(report["bandwidth"].values()) > 0
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_table_with_no_tokenizer_and_a_short_context(llama):
    table = bench(llama, "--skip-tokenizer-init", "--max-model-len", 50)
    for label in ("prefill, 49 tokens", "decode, 3 requests", "rows in a step", "GB/s"):
        assert label in table
