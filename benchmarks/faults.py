"""Kills, freezes and cuts off a second node in mid-stream: `python benchmarks/faults.py`."""

import argparse
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from random import Random

import psutil

from checkpoints import download
from network import Network
from nodes import COMMON, SMALL, cluster_options, start_second_node, workload
from outrider import LLM, SamplingParams, StageError
from outrider.engine.engine import Engine

DRAFTER = {"speculative_config": {"method": "ngram"}}
Mend = Callable[[], object]


class SecondNode:
    """Each fault returns what mends it from outside, if anything has to."""

    def __init__(self, network: Network, model: str) -> None:
        self._network, self._model = network, model
        self.processes: list[psutil.Process] = []
        self._start()

    def _start(self) -> None:
        self.own = start_second_node(self._network, self._model, **cluster_options() | DRAFTER)

    def _family(self) -> list[psutil.Process]:
        node = psutil.Process(self.own.pid)
        self.processes += (family := [node, *node.children()])
        return family

    def kill_the_stage(self) -> Mend:
        self._family()[1].kill()
        return lambda: None

    def freeze_the_stage(self) -> Mend:
        self._family()[1].suspend()
        return lambda: None

    def kill_the_node(self) -> Mend:
        self._family()[0].kill()
        self.own.wait()
        return self._start

    def freeze_the_node(self) -> Mend:
        family = self._family()
        for process in family:
            process.suspend()
        return lambda: [process.resume() for process in family]

    def cut_the_cable(self) -> Mend:
        self._family()
        self._network.cut()
        return self._network.mend


def mend_once_noticed(engine: Engine, mend: Mend, notes: list[str]) -> None:
    began = time.monotonic()
    try:
        while True:
            engine.check_health()
            time.sleep(0.01)
    except StageError as error:
        notes.append(f"noticed in {time.monotonic() - began:4.1f} s: {error}")
    mend()


def main(model: str, runs: int) -> None:
    download(model)  # a namespace reaches only the other node
    random = Random(0)
    with contextlib.closing(Network()) as network, LLM(model, **COMMON) as alone:
        node = SecondNode(network, model)
        faults = [node.kill_the_stage, node.freeze_the_stage, node.kill_the_node]
        faults += [node.freeze_the_node, node.cut_the_cable]
        prompts = workload(alone, "chat")
        with network.on(0), LLM(model, **cluster_options() | DRAFTER) as llm:
            for run, fault in zip(range(runs), itertools.cycle(faults)):
                params = SamplingParams(seed=run, max_tokens=32, ignore_eos=True, logprobs=0)
                prompt, moment, notes = random.choice(prompts), random.randint(1, 20), []
                [request], mender = llm._engine.make_requests(prompt, params), None
                for _ in llm._engine.run([request]):
                    if request.num_generated >= moment and not mender:
                        arguments = (llm._engine, fault(), notes)
                        (
                            mender := threading.Thread(target=mend_once_noticed, args=arguments)
                        ).start()
                mender.join()
                [expected] = alone.generate({"prompt_token_ids": prompt}, params)
                assert llm._engine.output(None, [request]).outputs == expected.outputs
                print(f"{run + 1:2} {fault.__name__:16} same text; {notes[0]}", flush=True)
        assert node.own.wait(30) == 0
    alive = psutil.wait_procs(node.processes, timeout=5)[1]
    orphans = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    print(f"{len(orphans)} processes left behind")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--runs", type=int, default=20)
    main(**vars(parser.parse_args()))
