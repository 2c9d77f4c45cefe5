"""A real mixture of experts: its text against transformers', and what int8 changes and keeps."""

import argparse
import math
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, SamplingParams

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, PASSAGES, PASSAGE_TOKENS = 32, 4, 384
CHATS = [
    [{"role": "user", "content": text}]
    for text in (
        "Why is the sky blue?",
        "Write a Python function that reverses a string.",
        "Repeat this twice: The quick brown fox jumps over the lazy dog near the river bank.",
    )
]
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=5)
SAMPLED = SamplingParams(temperature=0.8, top_p=0.95, seed=1, max_tokens=TOKENS, logprobs=5)
FIXED = {"num_speculative_tokens": 3, "adaptive": False}
DRAFTERS = {
    None: None,
    "ngram": FIXED | {"method": "ngram"},
    "int4": FIXED | {"method": "draft_model", "model": MODEL, "quantization": "int4"},
}
# Pipeline stages, tokens in a step, and the drafter
ARRANGEMENTS = [(1, 17, "int4"), (2, 64, "ngram"), (3, 29, None), (3, 512, "int4")]


def open_llm(**options: Any) -> LLM:
    sizes = {"max_model_len": 512, "kv_cache_memory_bytes": 512 << 20, "max_num_seqs": 4}
    return LLM(MODEL, device="cpu", num_threads=1, **sizes | options)


def perplexity(llm: LLM) -> float:
    tokenizer = llm.get_tokenizer()
    encoded = (tokenizer.encode(text[:9000]) for _, text in sorted(topics.items()))
    passages = [ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS][:PASSAGES]
    prompts = [{"prompt_token_ids": ids} for ids in passages]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    rows = (pair for each in results for pair in zip(each.prompt_token_ids, each.prompt_logprobs))
    return math.exp(-fmean(row[token].logprob for token, row in rows if row))


@torch.no_grad()
def against_transformers() -> None:
    """If each token is transformers' likeliest after those before it, the texts are the same."""
    with open_llm(dtype="float32") as llm:
        results, tokenizer = llm.chat(CHATS, GREEDY), llm.get_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat, result in zip(CHATS, results):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        [reply] = result.outputs
        logits = model(torch.tensor([prompt + reply.token_ids])).logits
        rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        same = prompt == result.prompt_token_ids and rows.argmax(-1).tolist() == reply.token_ids
        gap = max(
            abs(entry.logprob - row[token].item())
            for row, entries in zip(rows, reply.logprobs)
            for token, entry in entries.items()
        )
        print(f"float32: same {len(rows)} tokens: {same}; logprobs within {gap:.1e}", flush=True)


def replies(llm: LLM) -> list[Any]:
    return [each.outputs for params in (GREEDY, SAMPLED) for each in llm.chat(CHATS, params)]


def invariance() -> None:
    with open_llm(quantization="int8") as llm:
        expected = replies(llm)
    for stages, chunk, drafter in ARRANGEMENTS:
        with open_llm(
            quantization="int8",
            pipeline_parallel_size=stages,
            max_num_batched_tokens=chunk,
            speculative_config=DRAFTERS[drafter],
        ) as llm:
            same, stats = replies(llm) == expected, llm.stats()
        print(
            f"int8, {stages} stages, chunks of {chunk}, drafter {drafter}: bit-identical: {same}; "
            f"{stats.accepted_tokens} of {stats.draft_tokens} drafts accepted",
            flush=True,
        )


def accuracy() -> None:
    with open_llm(dtype="float32") as llm:
        exact = perplexity(llm)
    with open_llm(quantization="int8") as llm:
        rounded = perplexity(llm)
    change = rounded / exact - 1
    print(f"perplexity, int8 {rounded:.3f} / float32 {exact:.3f} = {change:+.2%}, target within 1%")


def tool_call() -> None:
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    messages = [{"role": "user", "content": "What is the weather in Lisbon now?"}]
    with open_llm(quantization="int8") as llm:

        def answer() -> dict[str, Any]:
            tools = [{"type": "function", "function": weather}]
            [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=80), tools=tools)
            messages.append(result.outputs[0].message)
            print(messages[-1], flush=True)
            return messages[-1]

        [call] = answer()["tool_calls"]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 23}'})
        assert "Lisbon" in str(call["function"]["arguments"]) and "23" in answer()["content"]


def main() -> None:
    checks = {"text": against_transformers, "invariance": invariance, "perplexity": accuracy}
    checks["tools"] = tool_call
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    torch.set_num_threads(1)
    for name in parser.parse_args().checks:
        checks[name]()


if __name__ == "__main__":
    main()
