"""Command lines and keywords that were written for vLLM or llama-server."""

import shlex

import pytest
from typer.testing import CliRunner

from outrider import SamplingParams
from outrider.cli import app
from support.helpers import complete, cpu_llm


@pytest.fixture
def serve(monkeypatch, llama):
    started = []
    monkeypatch.setattr("outrider.server.run.run", lambda *arguments: started.extend(arguments))

    def invoke(line):
        arguments = ["serve", *shlex.split(line.replace("MODEL", str(llama)))]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return started

    return invoke


def test_vllms_spellings(serve, llama):
    options, settings = serve(
        "--model MODEL --seed 3 --max_model_len 4k --kv-cache-memory-bytes=4G -q awq_marlin "
        "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3 "
        "--served-model-name a b --override-generation-config.temperature 0.5 "
        """--default-chat-template-kwargs '{"enable_thinking": false}'"""
    )
    assert (options.model, options.seed, options.max_model_len) == (str(llama), 3, 4000)
    assert options.kv_cache_memory_bytes == 4 << 30
    assert (options.quantization, options.stored_format) == (None, "awq")
    assert options.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
    assert options.override_generation_config == {"temperature": 0.5}
    assert settings.served_model_names == ["a", "b"]
    assert settings.chat_template_kwargs == {"enable_thinking": False}


def test_llama_servers_spellings(serve, llama):
    options, settings = serve("-m MODEL -c 512 -t 3 --jinja -md MODEL -ngl 99 -fa --temp 0.2 -a x")
    assert (options.max_model_len, options.num_threads) == (512, 3)
    assert options.speculation().model == str(llama) and settings.served_model_names == ["x"]
    assert options.override_generation_config == {"temperature": 0.2}


def test_llama_servers_values(serve):
    line = "MODEL -t -1 -np -1 --temp .6 --presence-penalty 1.5 --draft-max 16 -ncmoe 3 -cd 0"
    options, _ = serve(line)
    assert (options.num_threads, options.max_num_seqs, options.n_cpu_moe) == (None, 64, 3)
    assert options.override_generation_config == {"temperature": 0.6, "presence_penalty": 1.5}
    assert options.speculative_config == {"method": "auto", "num_speculative_tokens": 16}


def test_what_only_tunes_gets_one_notice(serve, caplog):
    serve("MODEL --swap-space 4 --async-scheduling -O3 --compilation_config.pass_config.a true")
    [notice] = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert notice.endswith("--swap-space, --async-scheduling, -O, --compilation-config")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [("--kv-cache-dtype fp8", "int8"), ("--enable-lora", "--lora"), ("-ctk q4_0", "--kv-cache")],
)
def test_what_would_change_the_answer_is_refused_with_ours(serve, flags, advice):
    with pytest.raises(ValueError, match=advice):
        serve(f"MODEL {flags}")


def test_none_of_it_is_in_the_help():
    assert "swap-space" not in CliRunner().invoke(app, ["serve", "--help"]).stdout


def test_python_keywords(llama):
    def texts():
        with cpu_llm(llama, seed=1, swap_space=4, max_model_len="1k") as llm:
            return [complete(llm, [1], SamplingParams()).token_ids for _ in range(2)]

    first = texts()
    assert first == texts() and first[0] != first[1]
    with pytest.raises(ValueError, match="stored as unquantised, not awq"):
        cpu_llm(llama, quantization="awq")
