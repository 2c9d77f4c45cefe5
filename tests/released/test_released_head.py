"""An EAGLE-3 head that `outrider train-drafter` of cd7b67a trained. Never train it anew."""

import tarfile
from pathlib import Path

from outrider import LLM, SamplingParams

QUESTIONS = ["Why is the sky blue?", "Name three rivers.", "How do tides work?", "Hello"]


def test_the_head_still_drafts_well(tmp_path):
    with tarfile.open(Path(__file__).with_name("head.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    head = {"method": "eagle3", "model": str(tmp_path / "head")}
    head |= {"num_speculative_tokens": 3, "adaptive": False, "run_ahead": False}
    options = {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 8 << 20}
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    params, replies = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True), []
    for config in (None, head):
        with LLM(tmp_path / "target", speculative_config=config, **options) as llm:
            outputs = [result.outputs[0] for result in llm.chat(chats, params, use_tqdm=False)]
        replies.append([(output.text, output.token_ids) for output in outputs])
    assert replies[0] == replies[1]
    # Later drafts show that the head's own states are fed back as they were in training.
    stats = llm.stats()
    first, _, third = (count / stats.draft_rounds for count in stats.accepted_tokens_by_position)
    assert first > 0.5 and third > 0.2
