"""Stop rules act token by token, also in the middle of a run of accepted drafts."""

import shutil
from random import Random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from outrider import SamplingParams
from outrider.core.text import Transcript
from support.helpers import as_prompts, complete, cpu_llm, draft_model, edit_json

PROMPT = [10, 20, 30]
LETTERS = dict.fromkeys(range(256, 500), 20.0)  # the tokens that are whole characters


def params(**changes):
    return SamplingParams(
        **{"seed": 3, "max_tokens": 20, "logprobs": 1, "logit_bias": LETTERS} | changes
    )


@pytest.fixture(scope="module")
def free_run(llama):
    with cpu_llm(llama) as llm:
        output = complete(llm, PROMPT, params())
    assert len(set(output.token_ids[:12])) == 12 and len(output.text) == 40
    return output


@pytest.fixture(scope="module")
def llm(llama):
    """Drafts for itself, so every run is eight long."""
    with cpu_llm(
        llama, speculative_config=draft_model(llama, num_speculative_tokens=8), max_model_len=30
    ) as llm:
        yield llm
        assert llm.stats().accepted_tokens > 100


@pytest.mark.parametrize("count", range(1, 13))
def test_each_rule_at_each_place_in_a_run(llm, free_run, count):
    tokens, text = free_run.token_ids[:count], free_run.text[: 2 * count]

    output = complete(llm, PROMPT, params(max_tokens=count))
    assert (output.token_ids, output.text, output.finish_reason) == (tokens, text, "length")
    assert output.logprobs == free_run.logprobs[:count]

    output = complete(llm, PROMPT, params(stop_token_ids=[tokens[-1]]))
    assert (output.token_ids, output.text, output.finish_reason) == (tokens, text[:-2], "stop")
    assert output.stop_reason == tokens[-1]

    stop = text[-5:-1] if count > 2 else text[:-1]
    output = complete(llm, PROMPT, params(stop=["never", stop]))
    assert (output.token_ids, output.text) == (tokens, text[: text.index(stop)])
    assert (output.finish_reason, output.stop_reason, len(output.logprobs)) == ("stop", stop, count)


def test_the_context_limit(llm):
    for length in range(20, 30):
        output = complete(llm, [1] * length, params(max_tokens=None))
        assert (len(output.token_ids), output.finish_reason) == (30 - length, "length")


def test_min_tokens_holds_off_stop_tokens_and_strings(llm, free_run):
    eager_to_end = LETTERS | {511: 100}
    assert complete(llm, PROMPT, params(logit_bias=eager_to_end)).token_ids == [511]
    output = complete(
        llm, PROMPT, params(logit_bias=eager_to_end, min_tokens=5, stop=free_run.text[:2])
    )
    assert (output.token_ids, output.text) == ([*free_run.token_ids[:5], 511], free_run.text[:10])


def test_special_tokens_are_shown_on_request(llm):
    for skip, text in [(True, ""), (False, "</s></s>")]:
        settings = params(
            logit_bias={511: 100}, ignore_eos=True, max_tokens=2, skip_special_tokens=skip
        )
        assert complete(llm, PROMPT, settings).text == text


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_list_of_eos_ids_in_either_file(llama, free_run, tmp_path, file):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    edit_json(folder / file, eos_token_id=[free_run.token_ids[9], free_run.token_ids[4]])
    with cpu_llm(folder, speculative_config=draft_model(llama, num_speculative_tokens=8)) as llm:
        stopped, ignoring = llm.generate(
            as_prompts(PROMPT, PROMPT), [params(), params(ignore_eos=True)]
        )
        assert llm.stats().accepted_tokens > 0
    assert stopped.outputs[0].token_ids == free_run.token_ids[:5]
    assert ignoring.outputs[0].token_ids == free_run.token_ids


def stream(decode, prompt, tokens, stops=()):
    transcript, pieces = Transcript(decode, prompt, list(stops)), []
    for token in tokens:
        stopped = transcript.add(token, may_stop=True)
        pieces.append(transcript.read())
        if stopped:
            break
    transcript.close()
    pieces.append(transcript.read())
    assert "".join(pieces) == transcript.text
    return pieces


def test_characters_split_across_tokens_are_streamed_whole(llama):
    tokenizer, text = AutoTokenizer.from_pretrained(llama), "歪😸龘 naïve " * 4
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(stream(tokenizer.decode, tokens, tokens)) == text
    assert "".join(stream(tokenizer.decode, [1], tokens, ["龘 n"])) == "歪😸"
    assert "".join(stream(tokenizer.decode, [1], tokens[:4])) == "歪\ufffd"


def test_any_tokens_stream_to_what_they_decode_to(llama):
    tokenizer, random = AutoTokenizer.from_pretrained(llama), Random(0)

    def decode(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    for _ in range(200):
        tokens = random.choices([*range(512), *[511] * 50], k=30)
        assert "".join(stream(decode, [random.randrange(512)], tokens)) == decode(tokens)


def test_sentencepiece_keeps_its_spaces_and_bytes():
    vocabulary = {"<s>": 0, "▁Hello": 1, "▁world": 2, "<0xC3>": 3, "<0xA9>": 4, "▁": 5}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    assert (
        "".join(stream(tokenizer.decode, [0, 1], [2, 0, 2, 3, 4, 3, 4, 5, 1]))
        == " world worldéé  Hello"
    )
    assert "".join(stream(tokenizer.decode, [1, 0], [1, 2])) == "Hello world"
    assert "".join(stream(tokenizer.decode, [0], [5, 5, 1])) == "  Hello"


def test_only_what_could_begin_a_stop_string_is_held_back():
    transcript = Transcript(lambda ids: "".join(map(chr, ids)), [], ["a long stop string"])
    pieces = [transcript.add(ord(each), True) or transcript.read() for each in "So a lot"]
    assert pieces == ["S", "o", " ", "", "", "", "", "a lot"]
