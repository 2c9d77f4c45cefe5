"""Engines over a store: a hit changes no bit, and no fault of the store changes the text."""

import functools
import logging
import random
import shutil
import signal
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from outrider import SamplingParams
from outrider.config.kv_transfer import KVTransferConfig
from outrider.core.batch import Capacity
from outrider.kv_transfer import catalog
from outrider.kv_transfer import scheduler as transfers
from outrider.kv_transfer import store as stores
from outrider.kv_transfer.mover import Mover
from outrider.outputs import Stats
from outrider.runner.runner import ModelRunner, Runner
from support import tiny_deepseek, tiny_models
from support.fake_store import FakeStore
from support.helpers import as_prompts, complete, cpu_llm, draft_model, eagle3
from support.store_helpers import Hooked, redis_server
from support.tiny_heads import Head

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
LONG = tiny_models.prompt(300)
# Random drafters agree with their targets only through shared noise, so the choice is narrowed.
NOISY = SamplingParams(
    temperature=3,
    seed=1,
    max_tokens=24,
    ignore_eos=True,
    logprobs=2,
    logit_bias=dict.fromkeys(range(1, 9, 2), 30),
)


@pytest.fixture(autouse=True)
def short_runs(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(catalog, "RUN_TOKENS", 128)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    """Each family's folder, and its head."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "llama":
            return llama, eagle3(Head().save(folder))
        tiny_deepseek.add_mtp(tiny_models.make(family, folder), family)
        return folder, MTP

    return make


def disk(path, role="kv_both", **extra):
    extra = {"path": path} | extra
    return {"kv_connector": "disk", "kv_role": role, "kv_connector_extra_config": extra}


def hooked(path, role="kv_both", **extra):
    return disk(path, role, **extra) | {
        "kv_connector": "Hooked",
        "kv_connector_module_path": "support.store_helpers",
    }


def valkey(url, **extra):
    return {"kv_connector": "valkey", "kv_connector_extra_config": {"url": url} | extra}


def open_llm(folder, store, **options):
    defaults = {"skip_tokenizer_init": True, "max_model_len": 384, "num_threads": 1}
    return cpu_llm(folder, kv_transfer_config=store, **defaults | options)


def ask(llm, prompt=LONG):
    [result] = llm.generate(as_prompts(prompt), NOISY)
    return result.outputs, result.num_cached_tokens


def run(folder, store, prompt=LONG, **options):
    """In an engine of its own."""
    with open_llm(folder, store, **options) as llm:
        return *ask(llm, prompt), llm.stats()


@pytest.fixture(scope="module")
def plain(llama):
    with open_llm(llama, None, enable_prefix_caching=False) as llm:
        yield lambda prompt=LONG: ask(llm, prompt)[0]


@pytest.fixture
def filled(llama, tmp_path):
    run(llama, disk(tmp_path / "kv"))
    return tmp_path / "kv"


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("family", "hit"),
    [("llama", 288), ("deepseek_v3", 288), ("deepseek_v32", 288), ("deepseek_v4", 256)],
)
def test_another_split_gets_the_same_bits_and_drafts(models, tmp_path, family, hit, draft_logits):
    folder, head = models(family)
    store = disk(tmp_path)
    cold, cached, first = run(
        folder, store, speculative_config=head, pipeline_layer_partition=[2, 4]
    )
    assert cached == 0 and 0 < first.accepted_tokens < first.draft_tokens
    assert run(folder, None, speculative_config=head)[0] == cold
    expected, draft_logits[:] = [each.tolist() for each in draft_logits], []
    for options in ({}, {"pipeline_layer_partition": [3, 2, 1], "enable_prefix_caching": False}):
        warm, cached, stats = run(folder, store, speculative_config=head, **options)
        assert (warm, cached, stats.store_loaded_tokens) == (cold, hit, hit)
        assert stats.accepted_tokens_by_position == first.accepted_tokens_by_position
        assert stats.store_saved_tokens == stats.store_errors == 0
    assert [each.tolist() for each in draft_logits] == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v32", {"kv_cache_dtype": "int8", "block_size": 6}),
        ("llama", {"backend": "reference", "max_num_batched_tokens": 48}),
    ],
)
def test_other_layouts_come_back_as_they_were(models, tmp_path, family, options):
    cold, warm = (run(models(family)[0], disk(tmp_path), **options) for _ in range(2))
    assert warm[0] == cold[0] and warm[1] >= 288


def test_a_head_has_entries_of_its_own(models, filled, tmp_path, plain):
    (llama, head), store = models("llama"), disk(filled)
    other = eagle3(Head(aux_layers=[0, 2, 4]).save(tmp_path / "head"))
    forked = [*LONG[:160], 5, 6]  # the head's last row in a block depends on the token after it
    asked = [(head, LONG, 0), (head, LONG, 288), (head, forked, 144), (other, LONG, 0)]
    for config, prompt, hit in asked:
        assert run(llama, store, prompt, speculative_config=config)[:2] == (plain(prompt), hit)


def test_a_draft_model_loads_its_rows_too(llama, small_llama, tmp_path, plain, monkeypatch):
    passes, forward = [], ModelRunner.run

    def note(self, spans, *rest):
        outputs = forward(self, spans, *rest)
        if len(self.layers) == 5:
            passes.append((spans[0].start, outputs["logits"].tolist()))
        return outputs

    monkeypatch.setattr(ModelRunner, "run", note)
    *_, first = run(llama, disk(tmp_path), speculative_config=draft_model(small_llama))
    (start, logits), *later = passes
    passes.clear()
    outputs, cached, stats = run(llama, disk(tmp_path), speculative_config=draft_model(small_llama))
    assert (outputs, cached, start) == (plain(), 288, 0) and passes == [(288, logits), *later]
    assert stats.accepted_tokens == first.accepted_tokens > 0


@pytest.mark.parametrize(
    "split",
    [
        {"tensor_parallel_size": 2},
        {"decode_context_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
    ],
    ids=str,
)
def test_ranks_move_their_shares_and_fail_together(llama, tmp_path, split, saved):
    with open_llm(
        llama, disk(tmp_path), enable_prefix_caching=False, block_size=32, **split
    ) as llm:
        cold, _ = ask(llm)
        llm._engine.executor.flush_stores()
        assert ask(llm) == (cold, 288)
        flip(tmp_path / saved["paged", 2, 4])
        longer = [*LONG, *[3] * 40]
        outputs, cached = ask(llm, longer)
        llm._engine.executor.flush_stores()
        assert (cached, ask(llm, longer), ask(llm)) == (128, (outputs, 320), (cold, 288))


def test_a_prompt_hits_up_to_where_it_parts(llama, filled, plain):
    with open_llm(llama, disk(filled, "kv_consumer"), enable_prefix_caching=False) as llm:
        before = sorted(filled.iterdir())
        for shared, hit in [(15, 0), (16, 16), (130, 128), (207, 192), (300, 288)]:
            prompt = [*LONG[:shared], *[2] * 20]
            assert ask(llm, prompt) == (plain(prompt), hit)
        assert ask(llm, LONG[:160]) == (plain(LONG[:160]), 144)  # one token has to run
        scoring = llm.generate(as_prompts(LONG), SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert (scoring[0].num_cached_tokens, len(scoring[0].prompt_logprobs)) == (0, 300)
    assert sorted(filled.iterdir()) == before


def test_what_changes_the_rows_misses_and_nothing_else(llama, filled, tmp_path):
    def hit(folder, **options):
        return run(folder, disk(filled, "kv_consumer"), **options)[1]

    copy = shutil.copytree(llama, tmp_path / "copy")
    assert hit(copy, max_num_batched_tokens=40, max_model_len=500) == 288
    for options in (
        {"quantization": "int8"},
        {"kv_cache_dtype": "int8"},
        {"backend": "reference"},
        {"block_size": 32},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
    ):
        assert hit(copy, **options) == 0, options
    assert hit(tiny_models.make("llama", copy, seed=1)) == 0


@pytest.mark.parametrize("remembers", [True, False], ids=["in memory", "in the store"])
def test_a_salt_keeps_prompts_apart(llama, tmp_path, plain, remembers):
    def ask_with(salt):
        with open_llm(llama, disk(tmp_path)) as fresh:
            prompt = {"prompt_token_ids": LONG, "cache_salt": salt}
            [result] = (llm if remembers else fresh).generate(prompt, NOISY)
        assert result.outputs == plain()
        return result.num_cached_tokens

    with open_llm(llama, None) as llm:
        assert [*map(ask_with, ["a", "b", None, "a"])] == [0, 0, 0, 288]
        for bad in ("", 5):
            with pytest.raises(ValueError, match="cache_salt"):
                llm.generate({"prompt_token_ids": LONG, "cache_salt": bad})


def test_a_producer_answers_once_the_prompt_can_be_found(models, tmp_path):
    """Also if it has the prompt in memory, and the store has lost it."""
    folder, head = models("deepseek_v4")
    options = {"speculative_config": head, "pipeline_parallel_size": 2}
    with (
        open_llm(folder, disk(tmp_path / "kv", "kv_producer"), **options) as producer,
        open_llm(
            folder,
            disk(tmp_path / "kv", "kv_consumer"),
            speculative_config=head,
            enable_prefix_caching=False,
        ) as consumer,
    ):
        expected, _ = ask(consumer)
        for in_memory in (0, 256):
            results = producer.generate(as_prompts(LONG), SamplingParams(max_tokens=1, n=3))
            assert results[0].num_cached_tokens == in_memory
            assert ask(consumer) == (expected, 256)
            shutil.rmtree(tmp_path / "kv")
        assert producer.stats().store_saved_tokens == 2 * 256


def flip(path):
    entry = bytearray(path.read_bytes())
    entry[len(entry) // 2] ^= 4
    path.write_bytes(entry)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.fixture
def saved(monkeypatch):
    """The file that this process saves each kind of piece to, by its layer and first block."""
    names, save = {}, Mover.save

    def note(self, layer, piece):
        names[piece.group, layer, piece.first_block] = f"{self._key(layer, piece)}.kv"
        save(self, layer, piece)

    monkeypatch.setattr(Mover, "save", note)
    return names


@pytest.mark.parametrize(
    ("family", "faults"),
    [
        (
            "llama",
            [
                ("paged", 5, 8, flip, 128),
                ("paged", 0, 16, truncate, 256),
                ("paged", -1, 0, flip, 0),
            ],
        ),
        ("deepseek_v4", [("state", 0, 17, flip, 0), ("state", -1, 17, truncate, 0)]),
    ],
)
def test_damage_costs_a_recompute_and_is_mended(models, tmp_path, family, faults, saved, caplog):
    folder, head = models(family)
    options = {"speculative_config": head, "block_size": 16, "enable_prefix_caching": False}
    longer = [*LONG, *[3] * 50]
    expected, _, alone = run(folder, None, longer, **options)
    run(folder, disk(tmp_path / "sound"), **options)
    names, split = dict(saved), {"pipeline_parallel_size": 2, "max_num_batched_tokens": 40}
    with open_llm(folder, disk(tmp_path / "kv"), **options | split) as llm:
        for kind, layer, block, harm, hit in faults:
            shutil.rmtree(tmp_path / "kv", ignore_errors=True)
            harm(shutil.copytree(tmp_path / "sound", tmp_path / "kv") / names[kind, layer, block])
            before = llm.stats()
            assert ask(llm, longer) == (expected, hit)
            assert llm.stats().store_errors > before.store_errors
            assert llm.stats().accepted_tokens - before.accepted_tokens == alone.accepted_tokens
            llm._engine.executor.flush_stores()
            assert ask(llm, longer) == (expected, 336)
    assert len(warnings(caplog)) == 1


def test_a_writer_that_stopped_midway_leaves_a_shorter_hit(llama, tmp_path, plain, monkeypatch):
    save = Mover.save

    def some(self, layer, piece):
        if layer != 3 or piece.first_block == 0:
            save(self, layer, piece)

    with monkeypatch.context() as patch:
        patch.setattr(Mover, "save", some)
        run(llama, disk(tmp_path))
    assert [run(llama, disk(tmp_path))[:2] for _ in range(2)] == [(plain(), 128), (plain(), 288)]


def test_a_missing_or_full_store_gives_one_warning(llama, tmp_path, plain, caplog):
    (tmp_path / "file").touch()
    with redis_server("--maxmemory", "1") as (_, full):
        for store in (
            disk(tmp_path / "file" / "kv"),
            disk(tmp_path / "kv", max_bytes=5000),
            valkey(f"unix://{tmp_path}/nothing"),
            valkey(full),
        ):
            caplog.clear()
            with open_llm(llama, store, enable_prefix_caching=False) as llm:
                assert [ask(llm), ask(llm)] == [(plain(), 0)] * 2
            assert llm.stats().store_errors and len(warnings(caplog)) == 1


def test_a_prompt_too_long_for_the_store_evicts_nothing(llama, tmp_path, plain, caplog):
    run(llama, disk(tmp_path))
    size = sum(file.stat().st_blocks * 512 for file in tmp_path.rglob("*.kv"))
    store = disk(tmp_path, max_bytes=int(1.2 * size))
    with open_llm(llama, store, pipeline_parallel_size=2, max_model_len=1000) as llm:
        complete(llm, [7] * 900, SamplingParams(max_tokens=1))
    [warning] = warnings(caplog)
    assert "a prompt of 900 is not saved" in warning and llm.stats().store_errors == 1
    assert run(llama, store)[:2] == (plain(), 288)


@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_a_prompt_that_barely_fits_hits_or_is_refused(models, tmp_path, family):
    folder, hits = models(family)[0], []
    run(folder, disk(tmp_path / "all"))
    size = sum(file.stat().st_blocks * 512 for file in tmp_path.rglob("*.kv"))
    for share in (0.97, 1.05, 1.15, 2):
        store = disk(tmp_path / str(share), max_bytes=int(share * size))
        with open_llm(folder, store | {"kv_role": "kv_producer"}) as llm:
            ask(llm, [7] * 140), ask(llm)
        hits.append(run(folder, store)[1] > 0)
        assert hits[-1] != bool(llm.stats().store_errors)
    assert hits[-1] and not hits[0]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_server_that_stops_during_a_load(llama, plain, fate, monkeypatch, caplog):
    load = Mover.load

    def stop_first(self, layer, *rest):
        if layer == 1:
            server.send_signal(fate)
        return load(self, layer, *rest)

    monkeypatch.setattr(stores, "BATCH_BYTES", 1)
    monkeypatch.setattr(stores, "BATCHES_AHEAD", 1)
    with redis_server() as (server, url):
        run(llama, valkey(url), pipeline_parallel_size=2)
        assert run(llama, valkey(url))[:2] == (plain(), 288)
        monkeypatch.setattr(Mover, "load", stop_first)
        with open_llm(llama, valkey(url, timeout=1)) as llm:
            assert ask(llm) == (plain(), 0)
            server.kill()
    assert llm.stats().store_errors and len(warnings(caplog)) == 1


def test_a_lookup_that_hangs_holds_up_no_running_request(llama, filled, plain, monkeypatch):
    thawed = threading.Event()
    monkeypatch.setattr(Hooked, "before", staticmethod(lambda call, keys: thawed.wait()))
    with open_llm(llama, hooked(filled, timeout=600)) as llm:
        engine = llm._engine
        short, long = (engine.make_requests(each, NOISY)[0] for each in ([4], LONG))
        for _ in engine.run([short, long]):
            if short.finish_reason and not thawed.is_set():
                assert long.admitted_at is None
                thawed.set()
        assert ([long.output(0)], long.num_cached_tokens) == (plain(), 288)
    thawed.clear()
    outputs, cached, stats = run(llama, hooked(filled, timeout=0.05))
    thawed.set()
    assert (outputs, cached) == (plain(), 0) and stats.store_errors


def test_a_lookups_time_starts_when_its_turn_comes(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(transfers, "time", SimpleNamespace(monotonic=lambda: now))
    store = FakeStore(random.Random(0), {}, later=True)
    catalogs = [catalog.Catalog(0, b"fake", Capacity(16, 3, 3, 9, 16, 64), {"paged": ["0/"]})]
    config = KVTransferConfig(kv_connector="fake")
    moving = transfers.Transfers(transfers.OpenStore(store, config, catalogs), Stats())
    waiting = [Mock(first_bad_block=None, extend_keys=lambda *_: [bytes(32)]) for _ in range(3)]
    assert not moving.has_looked_up(waiting)
    now += 0.9 * store.timeout
    assert not moving.has_looked_up(waiting[1:])
    now += 0.9 * store.timeout
    assert not moving.has_looked_up(waiting[1:])
    now += 0.2 * store.timeout
    assert moving.has_looked_up(waiting[1:])
    assert moving.has_looked_up(waiting[2:])  # the store is resting, so nothing more is awaited


def test_a_request_resumes_from_the_store_after_a_stage_is_lost(models, tmp_path, plain):
    llama, head = models("llama")
    with open_llm(llama, disk(tmp_path), pipeline_parallel_size=2, speculative_config=head) as llm:
        ask(llm)
        engine = llm._engine
        engine.executor.flush_stores()
        [request] = engine.make_requests(LONG, NOISY)
        victim = engine.executor.supervisor.host._ranks[1, 0]
        for _ in engine.run([request]):
            if request.num_generated and victim:
                victim._process.kill()
                victim = None
            if not llm.stats().store_loaded_tokens:
                accepted_before = llm.stats().accepted_tokens
        assert [request.output(0)] == plain() and llm.stats().store_loaded_tokens == 288
        assert llm.stats().accepted_tokens > accepted_before


def test_steps_that_move_nothing_are_replayed(llama, filled, monkeypatch):
    hooks, forward = [], ModelRunner.run

    def note(self, spans, received, around=None):
        hooks.append(around)
        return forward(self, spans, received, around)

    monkeypatch.setattr(ModelRunner, "run", note)
    run(llama, disk(filled))
    assert hooks[0] and hooks[1:] == [None] * 23


def test_a_target_never_takes_a_draft_models_rows(llama, tmp_path):
    prompt = {"prompt_embeds": torch.randn(100, 64, generator=torch.Generator().manual_seed(0))}
    options = {"kv_transfer_config": disk(tmp_path), "skip_tokenizer_init": True}
    with cpu_llm(llama, speculative_config=draft_model(llama), **options) as llm:
        [cold] = llm.generate(prompt, NOISY)
    with cpu_llm(llama, **options) as llm:
        [hit] = llm.generate(prompt, NOISY)
    assert hit.num_cached_tokens == 96 and hit.outputs == cold.outputs


def test_weights_that_change_during_the_load_are_refused(llama, tmp_path, monkeypatch):
    folder, load = shutil.copytree(llama, tmp_path / "model"), Runner.load

    def load_and_replace(*arguments):
        load(*arguments)
        tiny_models.make("llama", folder, seed=1)

    monkeypatch.setattr(Runner, "load", load_and_replace)
    with pytest.raises(ValueError, match="changed while"):
        cpu_llm(folder, kv_transfer_config=disk(tmp_path / "store"))


def test_a_refusal_keeps_a_password_to_itself(llama):
    config = {"kv_connector": "valkey", "kv_connector_extra_config": "redis://:hunter2@host"}
    with pytest.raises(ValueError, match=r"redis://\*\*\*@host"):
        cpu_llm(llama, kv_transfer_config=config)
