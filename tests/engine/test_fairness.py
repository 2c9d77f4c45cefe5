"""Whose turn it is, on the fake model."""

from msgspec.structs import replace

from outrider import SamplingParams
from outrider.core.batch import Capacity
from outrider.core.request import Request
from outrider.engine.grammar_gate import GrammarGate
from outrider.engine.scheduler import Scheduler
from support.fake_model import FakePipeline, continuation

SMALL = Capacity(tokens=32, slots=4, outputs=32, blocks=1000, block_size=4, context=2000)


def ask(scheduler, prompt, max_tokens, n=1, priority=0):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    requests = [Request(prompt, params, key, set(), SMALL.context) for key in range(n)]
    for request in requests:
        request.group, request.priority = requests[0], priority
        scheduler.add(request)
    return requests


def steps_until(scheduler, pipeline, is_done):
    for steps in range(10_000):
        if is_done():
            return steps
        pipeline.submit(scheduler.plan())
        scheduler.apply(pipeline.results.popleft())
    raise AssertionError("it never ends")


def start(capacity=SMALL):
    return Scheduler(capacity, 1, True), FakePipeline(capacity, 1)


def test_many_choices_make_way_for_a_short_request_and_keep_their_text():
    scheduler, pipeline = start()
    many = ask(scheduler, [1, 2], 100, n=12)
    steps_until(scheduler, pipeline, lambda: many[0].num_generated > 5)
    [short] = ask(scheduler, [3], 4)
    assert steps_until(scheduler, pipeline, lambda: short.finish_reason) <= 6
    steps_until(scheduler, pipeline, lambda: not scheduler.has_requests)
    assert [x.tokens[2:] for x in many] == [continuation([1, 2], key, 100) for key in range(12)]


def test_a_long_prompt_keeps_no_short_one_waiting():
    scheduler, pipeline = start()
    [long] = ask(scheduler, [1] * 900, 1)
    steps_until(scheduler, pipeline, lambda: long.computed)
    ask(scheduler, [2] * 900, 1)
    [short] = ask(scheduler, [3], 4)
    assert steps_until(scheduler, pipeline, lambda: short.finish_reason) == 4


def test_the_lowest_priority_goes_first_and_takes_a_slot():
    scheduler, pipeline = start(replace(SMALL, slots=1))
    [usual] = ask(scheduler, [1], 50)
    steps_until(scheduler, pipeline, lambda: usual.num_generated)
    [last], [first] = ask(scheduler, [2], 4, priority=1), ask(scheduler, [3], 4, priority=-1)
    steps_until(scheduler, pipeline, lambda: first.finish_reason)
    assert not usual.finish_reason
    steps_until(scheduler, pipeline, lambda: usual.finish_reason)
    assert last.num_generated == 0 and usual.tokens[1:] == continuation([1], 0, 50)


def test_short_requests_do_not_starve_one_that_waits_for_blocks():
    scheduler, pipeline = start(replace(SMALL, blocks=26))
    ask(scheduler, [5] * 9, 3)
    [long] = ask(scheduler, [1] * 100, 1)
    assert (
        steps_until(scheduler, pipeline, lambda: ask(scheduler, [2] * 9, 3) and long.finish_reason)
        < 200
    )


def test_a_grammar_is_not_compiled_for_a_client_that_has_left():
    def request(grammar):
        return Request([1], SamplingParams(structured_outputs={"grammar": grammar}), 0, set(), 9)

    gate, (first, left, last) = GrammarGate(), map(request, "abc")
    assert all(map(gate.holds, (first, left, last)))
    ticket, grammar = gate.next_order()
    assert grammar == "a" and gate.next_order() is None and gate.remove(left)
    assert gate.release(ticket - 1) == [] and gate.release(ticket) == [first]
    assert gate.next_order()[1] == "c" and not gate.holds(request("a"))
