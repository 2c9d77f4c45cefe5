import asyncio
from contextlib import aclosing

import pytest

from outrider import LLM, AsyncLLM, SamplingParams

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)


@pytest.fixture
def llm(llama):
    llm = AsyncLLM(llama, num_threads=1, max_num_seqs=2, speculative_config=NGRAM)
    yield llm
    llm.close()


async def joined(stream):
    outputs = {}
    async for result in stream:
        for delta in result.outputs:
            if (whole := outputs.setdefault(delta.index, delta)) is not delta:
                whole.extend(delta)
    result.outputs = [outputs[index] for index in sorted(outputs)]
    return result


def test_concurrent_streams_add_up_to_the_offline_results(llm, llama):
    prompts, chat = ["ab " * 20, "歪😸"], [{"role": "user", "content": "Hello"}]
    forms = [{"regex": "(ab ){9,}"}, None]
    shared = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": 2, "prompt_logprobs": 1}
    params = [SamplingParams(structured_outputs=form, stop="zz", **shared) for form in forms]

    async def together():
        streams = [*map(llm.generate, prompts, params), llm.chat(chat, params[1])]
        return await asyncio.gather(*map(joined, streams))

    with LLM(llama, num_threads=1) as offline:
        expected = offline.generate(prompts, params) + offline.chat(chat, params[1])
    assert asyncio.run(together()) == expected
    assert llm.stats().accepted_tokens > 0


def test_closing_or_cancelling_a_stream_gives_up_its_slot(llm):
    async def leave_twice():
        async with aclosing(llm.generate("a", ENDLESS)) as stream:
            await anext(stream)
        await anext(stream := llm.generate("b", ENDLESS))
        reader = asyncio.create_task(joined(stream))
        await asyncio.sleep(0)
        reader.cancel()
        await joined(llm.generate("c", SamplingParams(n=2)))

    endings = []
    llm._steps._observe = lambda delivery, now: endings.append(delivery.request.finish_reason)
    asyncio.run(leave_twice())
    assert (endings.count("abort"), llm._steps.num_unfinished) == (2, 0)


def test_a_bad_request_raises_and_the_engine_goes_on(llm):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        asyncio.run(joined(llm.generate({"prompt_token_ids": [9999]})))
    assert asyncio.run(joined(llm.generate("a"))).outputs[0].finish_reason


def test_a_panic_ends_open_streams(llm):
    def panic():
        raise BaseException("panic")  # as PyO3 does

    llm._steps.engine.step = panic
    with pytest.raises(RuntimeError, match="panic"):
        asyncio.run(joined(llm.generate("a")))


def test_closing_the_engine_ends_open_streams(llm):
    async def close_midway():
        async with llm:
            await anext(stream := llm.generate("a", ENDLESS))
        await joined(stream)

    with pytest.raises(RuntimeError, match="closed"):
        asyncio.run(close_midway())
    assert llm.stats().generated_tokens > 0
