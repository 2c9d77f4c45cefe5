"""Batches that lose nothing."""

import json

import pytest
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from outrider.cli import app
from outrider.cli.results import ResultsFile

FLAGS = ["--temperature=0", "--max-tokens=4", "--num-threads=1", "--max-model-len=200"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run(llama, tmp_path, output):
    def invoke(rows, *flags):
        lines = [each if isinstance(each, str) else json.dumps(each) for each in rows]
        (file := tmp_path / "rows.jsonl").write_text("\n".join(lines))
        arguments = ["generate", llama, "--file", file, "--output", output, *FLAGS, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return invoke


def results(output):
    return sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda each: each["row"])


def test_a_bad_row_gets_an_error_row(run, output):
    rows = [{"prompt": "a", "max_tokens": 2.0}, '{"prompt"', {"prompt": "#" * 900, "id": 7}, '"b"']
    for _ in ("first", "resumed"):
        with pytest.raises(ValueError, match="2 of the rows"):
            run(rows)
        first, malformed, long, last = results(output)
        assert [len(x["outputs"][0]["token_ids"]) for x in (first, last)] == [2, 4]
        assert "line 2: not valid JSON" in malformed["error"]["message"]
        assert "max_model_len" in long["error"]["message"] and long["input"] == {"id": 7}


def test_it_resumes_from_wherever_a_kill_has_cut_the_file(run, output):
    rows = [{"prompt": "abca"[n]} for n in range(4)]
    run(rows)
    whole, texts = output.read_bytes(), [x["outputs"] for x in results(output)]
    line = whole.index(b"\n")
    for size in (3, line, line + 1, line + 50, len(whole)):
        output.write_bytes(whole[:size])
        run(rows)
        assert [x["outputs"] for x in results(output)] == texts
        assert output.read_bytes().startswith(whole[:line] if size >= line else b"")


def test_rows_that_finish_behind_a_long_one_outlive_ctrl_c(run, output, monkeypatch):
    def write_three(self, *row, write=ResultsFile.write):
        write(self, *row)
        if output.read_bytes().count(b"\n") == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(ResultsFile, "write", write_three)
    assert run([{"prompt": "a", "max_tokens": 150, "ignore_eos": True}, *['"b"'] * 3]).exit_code
    assert [each["row"] for each in results(output)] == [2, 3, 4]


def test_no_other_file_is_added_to(run, output):
    run(['"a"'])
    with pytest.raises(ValueError, match="another model or other settings"):
        run(['"a"'], "--seed=1")
    output.write_text("my notes")
    with pytest.raises(ValueError, match="holds something else"):
        run(['"a"'])
    assert output.read_text() == "my notes"


def test_openais_format_in_and_out(run, output):
    body = {"model": "gpt", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
    row = {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": body}
    with pytest.raises(ValueError, match="1 of the rows"):
        run(
            [
                row,
                row | {"custom_id": "y", "url": "/v1/embeddings"},
                {"prompt": "a", "max_tokens": 3},
            ]
        )
    good, bad, own = results(output)
    reply = ChatCompletion.model_validate(good["response"]["body"])
    assert (good["custom_id"], good["error"], bad["custom_id"]) == ("x", None, "y")
    assert reply.choices[0].message.content == own["outputs"][0]["text"] and "url" in str(
        bad["error"]
    )
