"""GGUF files from llama.cpp's own converter, against what llama.cpp makes of them."""

import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.loading.gguf.metadata import GgufMetadata
from outrider.models.glm_moe_dsa import GlmMoeDsa
from support import tiny_models, tiny_published
from support.helpers import as_prompts
from support.packing import pack
from support.same_text import MTP, first_chain, open_llm

QWEN, PROMPT = "qwen3_5_text", list(range(40, 0, -1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(Path(__file__).parent / "llama_cpp_files/files.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("llama_cpp"), filter="data")
    return folder


def logprobs(model, tokens, **options):
    with open_llm(model, **options) as llm:
        [result] = llm.generate(as_prompts(tokens), SamplingParams(max_tokens=1, prompt_logprobs=0))
    return torch.tensor([row[t].logprob for t, row in zip(tokens, result.prompt_logprobs) if row])


@pytest.mark.parametrize("family", [x for x in tiny_published.SETTINGS if "assistant" not in x])
def test_logprobs_agree_with_llama_cpp(files, family, caplog):
    theirs = np.load(files / family / "llama_cpp.npz")
    tokens = theirs["tokens"].tolist()
    expected = torch.tensor(theirs["logprobs"])
    ours = logprobs(files / family / "whole", tokens)
    rounding = 1e-4 if family == "kimi_k3" else 1e-5  # its converter multiplies norms into scores
    assert_close(ours, logprobs(files / family / "source", tokens), atol=rounding, rtol=0)
    # llama.cpp looks GELU up in a table of float16, whose inputs and outputs are good to 5e-4.
    assert_close(ours, expected, atol=1e-2 if "gemma" in family else 1e-4, rtol=0)
    if (fused := files / family / "fused").exists():
        assert torch.equal(logprobs(fused, tokens), ours)
    assert not caplog.messages


def test_every_family_is_among_them():
    assert tiny_models.EVERY_FAMILY.keys() - tiny_models.STAND_INS <= tiny_published.SETTINGS.keys()


@pytest.mark.parametrize("family", [QWEN, "qwen4_exp_text"])
def test_tensor_ranks_and_packs_keep_the_files_order_of_heads(files, family, tmp_path):
    expected = logprobs(model := files / family / "whole", PROMPT)
    assert_close(logprobs(model, PROMPT, tensor_parallel_size=2), expected, atol=1e-4, rtol=0)
    assert torch.equal(logprobs(pack(model, tmp_path / "packed"), PROMPT), expected)


def drafted(target, draft_logits, **settings):
    draft_logits.clear()
    return first_chain(target, MTP | settings, draft_logits, PROMPT)[2]


@pytest.mark.parametrize("family", tiny_models.HYBRIDS)
def test_the_mtp_layer_in_a_file(files, family, draft_logits):
    ours, expected = (drafted(files / family / x, draft_logits) for x in ("whole", "source"))
    assert_close(ours, expected, atol=1e-4, rtol=0)


def test_the_mtp_layer_beside_a_file(files, draft_logits, tmp_path):
    expected, apart = drafted(files / QWEN / "whole", draft_logits), files / QWEN / "apart"
    for model in (apart, f"{apart}:F32", apart / "tiny-F32.gguf"):
        assert torch.equal(drafted(model, draft_logits), expected)
    alone = shutil.copy(apart / "tiny-F32.gguf", tmp_path / "other-F32.gguf")
    layer = shutil.copy(apart / "mtp-tiny-F32.gguf", tmp_path)
    with pytest.raises(ValueError, match="no MTP layer"):
        drafted(alone, draft_logits)
    assert torch.equal(drafted(alone, draft_logits, model=str(layer)), expected)


def test_gemmas_assistant(files, draft_logits):
    ours, expected = (
        drafted(files / "gemma4_text" / x, draft_logits, model=str(files / "gemma4_assistant" / x))
        for x in ("whole", "source")
    )
    assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("context", "indexing"), [(1 << 20, [0, 1, 2, 6, 10]), (202752, range(12))]
)
def test_glm_5_2_in_a_file_that_has_an_indexer_in_every_layer(files, context, indexing):
    fields = gguf.GGUFReader(files / "glm_moe_dsa/whole/tiny-F32.gguf").fields
    metadata = {key: each.contents() for key, each in fields.items() if "indexer.types" not in key}
    metadata |= {"glm-dsa.block_count": 12, "glm-dsa.context_length": context}
    names = ["token_embd.weight", *(f"blk.{n}.indexer.attn_k.weight" for n in range(12))]
    tensors = dict.fromkeys(names, SimpleNamespace(shape=(96, 32)))
    kinds = GlmMoeDsa.from_gguf(GgufMetadata(metadata, tensors, list))["indexer_types"]
    assert [index for index, each in enumerate(kinds) if each == "full"] == list(indexing)
