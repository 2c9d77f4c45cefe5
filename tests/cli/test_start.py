"""Start-up imports only what it needs, and checks paths and flags before that."""

import json
import subprocess
import sys

import pytest

from outrider.config.options import EngineOptions
from outrider.layers.weights import Linear
from outrider.packer.pack import pack_model
from support import tiny_gguf, tiny_models
from support.planning import plan_for


def outrider(*arguments):
    """Its last words, which are empty if it succeeds, and the packages that it has imported."""
    # `gguf` would import mistral-common, which is here only as an oracle, and that the hub.
    program = "import sys; sys.modules['mistral_common'] = None; import outrider.cli as c; c.main()"
    command = [sys.executable, "-X", "importtime", "-c", program, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    imported = {line.split()[-1] for line in lines if line.startswith("import time:")}
    return lines[-1] if done.returncode else "", imported


@pytest.mark.parametrize("form", ["folder", "gguf", "packed"])
def test_a_model_on_disk_needs_neither_transformers_nor_the_hub(llama, tmp_path, form):
    model = llama
    if form == "gguf":
        model = tiny_gguf.convert(llama, tmp_path / "m.gguf")
    elif form == "packed":  # of a family whose config takes transformers
        folder = tiny_models.make("phi3", tmp_path / "phi3", num_hidden_layers=1)
        options = EngineOptions(model=str(folder), tokenizer=str(llama), num_threads=1)
        pack_model(options, model := tmp_path / "packed")
    error, imported = outrider("generate", model, "Hi", "--max-tokens", 1, "--device", "cpu")
    assert not error and "torch" in imported
    assert not imported & {"transformers", "huggingface_hub", "fastapi", "rich", "triton"}
    assert ("gguf" in imported) == (form == "gguf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "{tmp}/nothing", "Hi"], "there is no folder"),
        (["chat", "{tmp}/nothing.gguf"], "there is no file"),
        (["plan", "{tmp}"], "has no config.json and no GGUF file"),
        (["bench", "{model}", "--tokenizer", "{tmp}/nothing"], "--tokenizer: there is no folder"),
        (["serve", "{model}", "-sc", json.dumps({"model": "{tmp}"})], "--speculative-config: "),
        (["serve", "{model}", "--chat-template", "{tmp}/nothing"], "--chat-template: cannot read"),
        (["generate", "{model}", "Hi", "--quantization", "int3"], "quantization: expected"),
        (["generate", "{model}", "Hi", "--top-p", "2"], "top_p: expected"),
        (["train-drafter", "{model}", "--output", "{model}"], "is not empty"),
        (["pack", "{model}", "--output", "{model}"], "is not empty"),
        (["pack", "{model}", "--output", "{tmp}", "--calibrate"], "needs --quantization"),
    ],
)
def test_a_slip_is_refused_before_pytorch_is_imported(llama, tmp_path, arguments, message):
    filled = (x.replace("{tmp}", str(tmp_path)).replace("{model}", str(llama)) for x in arguments)
    error, imported = outrider(*filled)
    assert message in error and "typer" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


def test_planning_does_not_go_through_every_expert(tmp_path, monkeypatch):
    folder, declared, init = tiny_models.make("qwen3_moe", tmp_path), [], Linear.__init__
    monkeypatch.setattr(Linear, "__init__", lambda *a, **k: declared.append(init(*a, **k)))

    def count(experts):
        declared.clear()
        plan = plan_for(folder, load_format="dummy", hf_overrides={"num_local_experts": experts})
        return plan.rank_models()[0].weight_bytes, len(declared)

    (few_bytes, few), (many_bytes, many) = count(8), count(10_000)
    assert few == many and many_bytes > 100 * few_bytes
