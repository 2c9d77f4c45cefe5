"""Stores of format 1 that cd7b67a wrote. write.py describes each case.

Users' stores outlive releases. Never write these anew: a change that fails here needs a new format
version, and a way to read the old.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from outrider import LLM, SamplingParams

HERE = Path(__file__).parent
with tarfile.open(HERE / "stores.tar.xz") as archive:
    CASES = json.load(archive.extractfile("cases.json"))
SMALL = {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 8 << 20}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for name in ("stores.tar.xz", "head.tar.xz"):
        with tarfile.open(HERE / name) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def check_hit(root, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_INSTRUCTION_SET", "portable")  # which every processor has
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def check(name, prompt, cached):
        """Returns the copy of the store that was hit."""
        case, store = CASES[name], shutil.copytree(root / "stores" / name, tmp_path / "store")
        options = json.loads(json.dumps(case["options"]).replace("ROOT", str(root)))
        disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(store)}}
        length = case.get("max_tokens", 4)
        params = SamplingParams(temperature=0, max_tokens=length, logprobs=0, ignore_eos=True)
        with LLM(**SMALL | options, skip_tokenizer_init=True, kv_transfer_config=disk) as llm:
            [hit] = llm.generate(prompt, params, use_tqdm=False)
        with LLM(**SMALL | options, skip_tokenizer_init=True) as plain:
            [cold] = plain.generate(prompt, params, use_tqdm=False)
        assert (cold.num_cached_tokens, hit.num_cached_tokens) == (0, cached)
        assert llm.stats().store_errors == 0
        assert hit.outputs[0].token_ids == cold.outputs[0].token_ids
        # Random weights and RoPE's angles may differ in a last bit from one processor to another.
        assert logprobs(hit) == pytest.approx(logprobs(cold), abs=0.02)
        if "speculative_config" in options:
            assert llm.stats().draft_tokens > 0
            assert llm.stats().accepted_tokens == plain.stats().accepted_tokens
        return store

    return check


def logprobs(result):
    [output] = result.outputs
    return [row[token].logprob for token, row in zip(output.token_ids, output.logprobs)]


def entries(store):
    return {path.name: path.read_bytes() for path in store.glob("*.kv")}


@pytest.mark.parametrize("name", CASES)
def test_a_released_store_still_hits(name, check_hit, root):
    store = check_hit(name, CASES[name]["prompt"], CASES[name]["cached"])
    if name.startswith("draft-model"):
        # The target hits without its drafter's entries, so only the store shows a miss of those.
        assert entries(store) == entries(root / "stores" / name)
        # The archive dates each entry to 1970, and a use dates it anew.
        assert all(path.stat().st_mtime > 0 for path in store.glob("*.kv"))


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "mistral-window",
        "mistral-wider-window",
        "qwen2-layer-types",
        "gguf-mistral",
        "reference-window",
        "int8-cache-window",
        "deepseek_v32",
        "eagle3",
        "draft-model-window",
        "draft-model-both-windows",
    ],
)
def test_a_prefix_of_the_stored_prompt_hits(name, check_hit, root):
    """It needs rows that had left the window by the end of the stored prompt."""
    store = check_hit(
        name, {"prompt_token_ids": CASES[name]["prompt"]["prompt_token_ids"][:36]}, 32
    )
    if name.startswith("draft-model"):
        assert entries(store) == entries(root / "stores" / name)
