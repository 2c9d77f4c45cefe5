"""The command line."""

import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from outrider import SamplingParams
from outrider.cli import app
from outrider.cli.prompts import read_jobs
from support.helpers import NGRAM, cpu_llm

GREEDY = SamplingParams(temperature=0, max_tokens=12)
FLAGS = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu"]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def llm(llama):
    with cpu_llm(llama) as llm:
        yield llm


def reply(llm, *messages, params=GREEDY):
    return llm.chat(list(messages), params)[0].outputs[0].text


def invoke(command, model, *arguments, stdin=None):
    return CliRunner().invoke(
        app, [command, str(model), *FLAGS, *map(str, arguments)], stdin, catch_exceptions=False
    )


def outrider(*arguments, stdin=b""):
    return subprocess.run(
        [sys.executable, "-m", "outrider", *arguments], input=stdin, capture_output=True
    )


def test_a_prompt_on_stdin_streams_through_a_speculative_pipeline(llama, llm):
    speculation = ["--pipeline-parallel-size", "2", "--speculative-config", json.dumps(NGRAM)]
    done = outrider(
        "generate",
        llama,
        *FLAGS,
        *speculation,
        "--logit-bias",
        '{"300": 100}',
        stdin="\ufeffé\r\n".encode(),
    )
    assert (
        done.stdout.decode()
        == reply(llm, user("é"), params=GREEDY.replace(logit_bias={300: 100})) + "\n"
    )
    first, *summary, last = done.stderr.decode().splitlines()
    assert re.fullmatch(r"\[12 tokens, [\d.]+ tok/s; .* accepted [1-9]\d* of \d+ drafts\]", last)
    assert first.startswith("Outrider ")
    assert [x.split()[0] for x in summary] == ["Model", "Stage", "Stage", "Context", "Drafter"]


def test_piped_text_follows_the_prompt_and_quiet_is_quiet(llama, llm):
    done = outrider("generate", llama, "Sum up:", *FLAGS, "--quiet", stdin=b"Notes\n")
    assert (done.stdout.decode(), done.stderr) == (reply(llm, user("Sum up:\n\nNotes")) + "\n", b"")


def test_a_full_context_drops_old_turns(llama):
    done = invoke("chat", llama, "--max-model-len", 100, stdin="Hello there\n" * 6)
    assert "oldest turns are dropped" in done.stderr and "error" not in done.stderr


def test_a_near_miss_is_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ValueError, match=r"did you mean .*model\.gguf"):
        invoke("chat", tmp_path / "model.ggu")


def test_a_tilde_that_the_shell_has_left(llama, llm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "prompts.jsonl").write_text('"Hi"')
    printed = invoke("generate", llama, "--file=~/prompts.jsonl").stdout
    assert printed == reply(llm, user("Hi")) + "\n"


def test_the_template_applies_unless_raw(llama, llm):
    system = {"role": "system", "content": "Be [bold]"}
    assert (
        invoke("generate", llama, "Hi", "--system", system["content"]).stdout
        == reply(llm, system, user("Hi")) + "\n"
    )
    first, second = (each.outputs[0].text for each in llm.generate(["a", "b"], GREEDY))
    printed = invoke("generate", llama, "a", "b", "--raw").stdout
    assert printed == f"--- prompt 1\n{first}\n--- prompt 2\n{second}\n"


def test_json_lines_in_and_out(llama, llm, tmp_path):
    rows = [
        {"prompt": "a\u2028b", "id": "007"},
        {"messages": [user("c")], "max_completion_tokens": 3, "system": "s", "seed": None},
        "d",
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(
        ("\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)).encode()
    )
    printed = invoke("generate", llama, "--file", path, "--json").stdout
    results = [json.loads(line) for line in printed.removesuffix("\n").split("\n")]
    assert [result["outputs"][0]["text"] for result in results] == [
        reply(llm, user("a\u2028b")),
        reply(
            llm, {"role": "system", "content": "s"}, user("c"), params=GREEDY.replace(max_tokens=3)
        ),
        reply(llm, user("d")),
    ]
    assert results[0]["input"] == {"id": "007"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "line 2: not valid JSON"),
        (b'{"text": "a"}', "line 2: expected an object with exactly one of prompt"),
        (b'{"prompt": 5}', "line 2: prompt: expected str"),
        (b'{"prompt": "a", "top_p": 7}', "line 2: top_p"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "prompts.jsonl").write_bytes(b'"fine"\n' + line)
    with pytest.raises(ValueError, match=message):
        read_jobs(tmp_path / "prompts.jsonl")


def test_chat_remembers_until_cleared(llama, llm):
    first = reply(llm, user("a"))
    second = reply(llm, user("a"), {"role": "assistant", "content": first}, user("b"))
    done = invoke(
        "chat", llama, "--max-model-len", 150, stdin=f"a\n{'#' * 200}\nb\n\n/clear\na\n/exit\nc\n"
    )
    assert done.stdout == f"{first}\n{second}\n{first}\n"
    assert "max_model_len (150)" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--quantization", "int3"], "quantization: expected one of"),
        (["hi", "--speculative-config", "{method"], "--speculative-config: expected a JSON object"),
        (["hi", "--top-p", "2"], "top_p: expected"),
        (["--file", "missing.jsonl"], "missing.jsonl"),
        ([], "no prompt"),
    ],
)
def test_errors_are_one_line(llama, arguments, message):
    done = outrider("generate", llama, *arguments)
    [line] = done.stderr.decode().splitlines()
    assert done.returncode == 1 and line.startswith("error: ") and message in line
