"""Packs tiny models, and compares what they say."""

from typer.testing import CliRunner

from outrider import SamplingParams
from outrider.cli import app
from support import tiny_models
from support.helpers import complete, cpu_llm

PROMPT = tiny_models.prompt(21)
PARAMS = SamplingParams(seed=1, max_tokens=6, logprobs=0)


def pack(model, output, *flags):
    arguments = ["pack", model, "--output", output, "--num-threads", 1, *flags]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return output


def open_model(model, **options):
    return cpu_llm(model, skip_tokenizer_init=True, **options)


def bits_of(llm):
    output = complete(llm, PROMPT, PARAMS)
    return output.token_ids, output.cumulative_logprob


def said_by(model, **options):
    with open_model(model, **options) as llm:
        return bits_of(llm)
