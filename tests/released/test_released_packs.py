"""Packed models of format 1 open and mean what they did."""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest
import torch

from outrider import SamplingParams
from outrider.loading.gguf.blocks import NATIVE, block_size, read_blocks
from outrider.ops.cpu.backend import CpuOps
from support.helpers import complete, cpu_llm

HERE = Path(__file__).parent
# Of the panels that `digest_of_panels` makes. Never change one: users have these bytes on disk.
DIGESTS = {
    "Q4_0": "ebe316cba2ad6823",
    "Q4_1": "b70922666d55de74",
    "Q5_0": "2ec4003474b90a32",
    "Q5_1": "c059a7dc3eedd01e",
    "Q8_0": "ac156277d931dca2",
    "IQ4_NL": "feaedeb58c86979f",
    "MXFP4": "1fbe3e82787b3257",
    "Q2_K": "91bd732822ae5ab1",
    "Q3_K": "ebef21548ec9c5d1",
    "Q4_K": "22f8aa9e8d78a84a",
    "Q5_K": "c32d67eb6cf223e7",
    "Q6_K": "b58b5b1a06d05090",
    "IQ4_XS": "cc0c4ac614ebda4e",
    "IQ3_S": "ce7da3efbf11cab2",
    "IQ3_XXS": "90cc25a1f835e3a8",
    "IQ2_S": "d2aa0edfc0e8bb93",
    "IQ2_XS": "0245cbdb6c6ede3d",
    "IQ2_XXS": "e563eeebfa466f13",
    "IQ1_M": "2607b071e92bf688",
    "IQ1_S": "cdcfc1bab14fb930",
}


def digest_of_panels(kind):
    data = bytearray(hashlib.shake_128(kind.encode()).digest(19 * 2 * block_size(kind)[1]))
    blocks = read_blocks(torch.frombuffer(data, dtype=torch.uint8).view(19, -1), kind)
    return hashlib.sha256(CpuOps(1).interleave(blocks).data.numpy()).hexdigest()[:16]


@pytest.mark.parametrize("kind", NATIVE)
def test_every_bit_of_a_panel_stays_where_it_was(kind):
    assert digest_of_panels(kind) == DIGESTS[kind]


def test_a_packed_mixture_of_experts_says_what_it_said(tmp_path):
    with tarfile.open(HERE / "packed.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    said = json.loads((tmp_path / "said.json").read_text())
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    with cpu_llm(tmp_path / "model", skip_tokenizer_init=True) as llm:
        output = complete(llm, said["prompt"], params)
    assert output.token_ids == said["tokens"]
    assert output.cumulative_logprob == pytest.approx(said["logprob"], abs=1e-3)
