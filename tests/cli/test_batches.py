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


def test_failed_rows_are_tried_again(run, output):
    rows = ['"a"', {"prompt": "#" * 400, "weight": float("nan")}]
    with pytest.raises(ValueError, match="1 of the rows"):
        run(rows)
    first = results(output)[0]
    run(rows, "--max-model-len=600")
    same, mended = results(output)
    assert same == first and mended["outputs"] and mended["input"] == {"weight": None}


def test_a_rows_fields_mean_what_they_do_to_the_server(run, output):
    rows = [{"grammar": 'root ::= "a"'}, {"logit_bias": [[9, 100]], "thinking_token_budget": -1}]
    with pytest.raises(ValueError, match="1 of the rows"):
        run([{"prompt": "b"} | each for each in (*rows, {"truncate_prompt_tokens": 1})])
    bound, biased, refused = results(output)
    assert bound["outputs"][0]["text"] == "a" and biased["outputs"][0]["token_ids"] == [9] * 4
    assert "batch format" in refused["error"]["message"]


def test_flags_apply_to_openais_rows(run, output):
    row = {"custom_id": "x", "body": {"messages": [{"role": "user", "content": "a"}]}}
    run([row, '"a"'], "--logprobs=2", "--prediction=b", "--system=Be brief")
    theirs, own = results(output)
    reply = ChatCompletion.model_validate(theirs["response"]["body"])
    assert reply.usage.prompt_tokens == len(own["prompt_token_ids"])
    assert len(reply.choices[0].logprobs.content[0].top_logprobs) == 2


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
    for flag in ("--seed=1", "--kv-cache-dtype=int8", '--hf-overrides={"rms_norm_eps": 1}'):
        with pytest.raises(ValueError, match="another model or other settings"):
            run(['"a"'], flag)
    for text in ("my notes", '{"row": 1}'):
        output.write_text(text)
        with pytest.raises(ValueError, match="holds something else"):
            run(['"a"'])
        assert output.read_text() == text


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
