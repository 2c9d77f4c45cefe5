import itertools
import signal
import subprocess
import sys

import pytest

from outrider import SamplingParams
from support.helpers import NGRAM, as_prompts, cpu_llm

PROMPTS, PARAMS = as_prompts([1, 2] * 20, [1, 2] * 9), SamplingParams(seed=0, max_tokens=5)


def interrupt_at(number):
    """A tracer that presses Ctrl-C before that line of the scheduler's books."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            signal.raise_signal(signal.SIGINT)
        is_book = frame.f_code.co_filename.endswith(("cache_manager.py", "pool.py"))
        return trace if is_book else None

    return trace


@pytest.fixture
def foreground():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_between_any_two_lines_leaves_no_block_held(llama, foreground):
    with cpu_llm(llama, speculative_config=NGRAM, skip_tokenizer_init=True) as llm:
        expected, manager = llm.generate(PROMPTS, PARAMS), llm._engine.scheduler.cache_manager
        for number in range(0, 400, 7):
            with pytest.raises(KeyboardInterrupt):
                sys.settrace(interrupt_at(number))
                try:
                    llm.generate(PROMPTS, PARAMS)
                finally:
                    sys.settrace(None)
            assert manager.usage == 0 and not manager.running
        assert [x.outputs for x in llm.generate(PROMPTS, PARAMS)] == [x.outputs for x in expected]


def test_a_thread_that_wakes_in_pytorch_during_exit_is_no_crash():
    script = """
import threading, time, torch, outrider.ops.cpu.backend
def work():
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)
torch.set_num_threads(1)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
