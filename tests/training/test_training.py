"""Training a tiny head, for seconds."""

import json
import re

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from outrider import SamplingParams
from outrider.cli import app
from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine
from outrider.training import run, workspace
from outrider.training.corpus import Corpus, Example
from outrider.training.export import save_head
from outrider.training.fitting import Fitting
from outrider.training.student import Pack
from outrider.training.writer import Writer
from support import tiny_models
from support.helpers import complete, cpu_llm, eagle3
from support.tiny_heads import load_with_speculators, speculators_chain

CPU, AUX_LAYERS = torch.device("cpu"), [2, 3, 3]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look at it takes a tenth of a second, so a run does the same on any machine."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(workspace, "monotonic", lambda: next(ticks) / 10)


def train(model, output, *arguments):
    flags = [
        "--output",
        output,
        "--device",
        "cpu",
        "--max-model-len",
        200,
        "--max-num-seqs",
        16,
        "--num-threads",
        1,
    ]
    return CliRunner().invoke(
        app, list(map(str, ["train-drafter", model, *flags, *arguments])), catch_exceptions=False
    )


@pytest.fixture(scope="module")
def written(llama, tmp_path_factory):
    options = EngineOptions(
        model=str(llama), device="cpu", max_num_seqs=8, kv_cache_memory_bytes=3 << 20
    )
    engine, corpus = Engine(options, [*AUX_LAYERS, 6]), Corpus(tmp_path_factory.mktemp("corpus"))
    stats = engine.scheduler.stats
    for example in Writer(engine, 0).examples(None, lambda: stats.generated_tokens < 4000):
        corpus.add(example)
    corpus.flush()
    engine.close()
    assert stats.cached_tokens > 0 and stats.preemptions > 0
    return engine.source, corpus


def test_examples_hold_the_targets_own_hidden_states(llama, written):
    oracle = tiny_models.load(llama)
    for example in written[1]:
        with torch.no_grad():
            hidden = oracle(example.tokens[None, :-1], output_hidden_states=True).hidden_states
        assert_close(
            example.states[:, :3],
            torch.stack([hidden[layer][0] for layer in AUX_LAYERS], 1).bfloat16(),
        )


def test_the_student_the_engine_and_speculators_run_one_head(
    llama, written, tmp_path, draft_logits
):
    source, corpus = written
    fitting = Fitting(source, corpus, CPU, 400)
    for _ in range(5):
        fitting.update(0)
    verifier = {"name_or_path": None, "architectures": []}
    save_head(tmp_path, fitting.student, fitting.teacher, fitting.layer, AUX_LAYERS, verifier)
    prompt, target = tiny_models.prompt(30), tiny_models.load(llama)
    with cpu_llm(llama, speculative_config=eagle3(tmp_path), dtype="float32") as llm:
        tokens = prompt + complete(llm, prompt, SamplingParams(temperature=0)).token_ids[:1]
    served = torch.stack(draft_logits[:3])
    drafts = served.argmax(-1).tolist()
    library = speculators_chain(load_with_speculators(tmp_path, target), target, tokens, drafts)
    assert_close(served, library, atol=1e-4, rtol=0)

    text = torch.tensor([*tokens, *drafts])
    with torch.no_grad():
        hidden = target(text[None, :-1], output_hidden_states=True).hidden_states
        example = Example(
            text, torch.stack([hidden[layer][0] for layer in (*AUX_LAYERS, 6)], 1), len(prompt)
        )
        pack = Pack.of([corpus[0], example], CPU)
        first = len(corpus[0].states) + len(prompt)
        steps = fitting.student.unroll(pack, 3, every_chain=True)
        trained = torch.cat([step.logits[step.rows == first + n] for n, step in enumerate(steps)])
    # The saved weights are rounded to bfloat16, whose error is 0.4% in each.
    assert (served - trained).norm() < 0.01 * trained.norm()


def test_a_trained_head_gets_drafts_accepted(llama, tmp_path):
    done = train(llama, tmp_path, "--minutes", 2)
    assert float(re.search(r"([\d.]+) tokens per verification", done.stdout)[1]) > 1.3
    assert "Fitting the head: 50%" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
    with pytest.raises(ValueError, match="is not empty"):
        train(llama, tmp_path)


def test_an_interrupted_run_resumes_within_its_disk_budget(llama, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps(f"Question {number}") + "\n" for number in range(30)))
    arguments = ["--prompts", prompts, "--minutes", 1, "--max-disk-gb", 0.001]
    update, numbers = Fitting.update, []

    def interrupt_once(self, share):
        numbers.append(self.updates)
        if len(numbers) == 20:
            raise KeyboardInterrupt
        return update(self, share)

    monkeypatch.setattr(Fitting, "update", interrupt_once)
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 2)
    assert train(llama, tmp_path / "head", *arguments).exit_code != 0
    assert 0.7e6 < Corpus(tmp_path / "head" / "unfinished").num_bytes < 1.05e6
    with pytest.raises(ValueError, match="unfinished run for another model or other prompts"):
        train(llama, tmp_path / "head")
    monkeypatch.setattr(run, "Writer", None)  # the responses are not written again
    assert "tokens per verification" in train(llama, tmp_path / "head", *arguments).stdout
    assert 14 <= numbers[20] <= 19


def test_too_little_text_is_no_head(llama, tmp_path):
    with pytest.raises(ValueError, match=r"wrote only \d+ tokens"):
        train(llama, tmp_path, "--minutes", 0.05)


def test_a_full_disk_and_a_cut_off_shard(written, tmp_path, caplog):
    corpus = Corpus(tmp_path)
    corpus.add(written[1][0])
    (tmp_path / "examples-00000000.partial").mkdir()  # so that it cannot be written
    with pytest.raises(OSError, match="If the disk is full"):
        corpus.flush()
    (tmp_path / "examples-00000000.partial").rmdir()
    corpus.flush()
    [shard] = tmp_path.iterdir()
    shard.write_bytes(shard.read_bytes()[:-9])
    assert len(Corpus(tmp_path)) == 0 and "is damaged" in caplog.text
