import json
import re

import pytest

from outrider import LLM, SamplingParams, StructuredOutputsParams

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{3,8}$"},
        "kind": {"enum": ["cat", "dog"]},
        "legs": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "kind", "legs"],
    "additionalProperties": False,
}
# For n-gram drafts to copy: some of it fits the schema, and some breaks it.
BAIT = '{"name": "rex", "kind": "cow", "legs": [true, true, 7]}} {{"name": 3}</s>' * 2


def is_pet(text):
    pet = json.loads(text)
    return list(pet) == PET["required"] and pet["kind"] in ("cat", "dog") and len(pet["legs"]) > 1


FORMS = [
    ({"json": PET}, is_pet),
    ({"json": json.dumps(PET)}, is_pet),
    ({"regex": r"(ab/){3,9}[0-9]{2}é"}, re.compile(r"(ab/){3,9}[0-9]{2}é").fullmatch),
    ({"choice": ['say "a|b"', "歪😸", "no"]}, ['say "a|b"', "歪😸", "no"].__contains__),
    ({"grammar": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ({"grammar": 'root ::= "a" [0-9] "z"'}, re.compile(r"a\dz").fullmatch),
]


@pytest.fixture(scope="module")
def alone(llama):
    with LLM(llama, num_threads=1) as llm:
        yield llm


def complete(llm, form, **params):
    params = SamplingParams(structured_outputs=form, **{"max_tokens": 200} | params)
    return llm.generate(BAIT, params)[0].outputs


@pytest.mark.parametrize(("form", "fits"), FORMS)
def test_text_has_the_form_asked_for(alone, form, fits):
    for output in complete(alone, form, n=4, seed=1):
        assert output.finish_reason == "stop"
        assert fits(output.text)


def test_json_object_is_an_object(alone):
    closers = {alone.get_tokenizer().convert_tokens_to_ids(c): 6 for c in '"}'}
    form = StructuredOutputsParams(json_object=True)
    for output in complete(alone, form, n=4, seed=1, logit_bias=closers):
        assert isinstance(json.loads(output.text), dict)


def test_a_finished_grammar_outranks_min_tokens(alone):
    [short] = complete(alone, {"choice": ["no"]}, min_tokens=20)
    [long] = complete(alone, {"regex": "[0-9]{1,30}"}, min_tokens=20, seed=0)
    assert (short.text, short.finish_reason) == ("no", "stop")
    assert len(long.text) >= 20


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"schema": PET}, "unknown field"),
        ({"choice": []}, "length"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "pet"}}, "pet"),
        ({"json": {"$ref": "#/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "unclosed"),
        ({"grammar": "start: nowhere"}, "nowhere"),
    ],
)
def test_a_bad_form_is_refused_before_anything_runs(alone, form, cause):
    steps = alone.stats().steps
    with pytest.raises(ValueError, match=f"structured_outputs: .*{cause}"):
        complete(alone, form)
    assert alone.stats().steps == steps


def test_a_dead_end_ends_only_its_own_request(alone):
    endless = {"grammar": 'start: "ab" loop\nloop: loop "c"'}
    params = [SamplingParams(structured_outputs=form) for form in (endless, {"choice": ["ok"]})]
    failed, fine = (result.outputs[0] for result in alone.generate(["a", "a"], params))
    assert (failed.finish_reason, fine.text) == ("error", "ok")
    assert failed.stop_reason.startswith("structured_outputs: ")


@pytest.mark.parametrize(("method", "stages"), [("ngram", 3), ("draft_model", 2), ("ngram", 1)])
def test_drafts_stages_and_preemption_change_nothing(alone, llama, small_llama, method, stages):
    forms = [form for form, _ in FORMS] + [{"json_object": True}, None]
    params = [
        SamplingParams(
            structured_outputs=form, temperature=heat, seed=seed, max_tokens=80, logprobs=1
        )
        for seed, form in enumerate(forms)
        for heat in (0, 1)
    ]
    prompts = [f"{index} {BAIT}" for index in range(len(params))]
    expected = [result.outputs for result in alone.generate(prompts, params)]
    drafter = {"method": method, "num_speculative_tokens": 4, "adaptive": False}
    drafter |= {"model": str(small_llama)} if method == "draft_model" else {}
    layers = 11 if method == "draft_model" else 6
    with LLM(
        llama,
        pipeline_parallel_size=stages,
        speculative_config=drafter,
        num_threads=stages,
        max_model_len=256,
        kv_cache_memory_bytes=448 * 512 * layers,  # a few prompts, but not their completions
    ) as llm:
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        for prompt, own, outputs in zip(prompts, params, expected):  # one at a time runs ahead
            assert llm.generate(prompt, own)[0].outputs == outputs
        stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.preemptions > 0


def test_a_long_chain_of_definitions_does_not_overflow_the_stack(alone):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"7000": {"const": 1}}}
    rules = "".join(f"r{i}: r{i + 1}\n" for i in range(15_000))
    for form in ({"json": schema}, {"grammar": f'start: r0\n{rules}r15000: "1"'}):
        assert complete(alone, form)[0].text == "1"
