"""Has the engine write responses, and keeps the hidden states that it computes on the way."""

import itertools
from collections.abc import Callable, Iterator

import torch

from outrider.core.batch import Intermediates
from outrider.core.request import Request
from outrider.core.spans import Step
from outrider.engine.engine import Engine
from outrider.engine.user_turn import QUESTION, UserTurn
from outrider.modeling.decoder import aux_name
from outrider.ops.pages import untouched_zeros
from outrider.ops.threads import torch_on_one_thread
from outrider.sampling_params import SamplingParams
from outrider.training.corpus import Example

# Many short responses teach more than a few long ones, and cost less attention.
RESPONSE = SamplingParams(temperature=0.6, top_p=0.95, max_tokens=224, min_tokens=2)


class Writer:
    """Hidden states are kept by KV slot, so a request that hits the prefix cache has them too."""

    def __init__(self, engine: Engine, first_seed: int) -> None:
        self._engine = engine
        self._seeds = itertools.count(first_seed)
        self._turn = UserTurn(engine.require_tokenizer("training"))
        runner, capacity = engine.executor.first.runner, engine.capacity
        self._buffers = runner.batches.full
        self._names = list(map(aux_name, engine.plan.exports.aux_layers))
        kv_slots = capacity.blocks * capacity.block_size
        shape = (kv_slots, len(self._names), runner.model.width)
        self._states = untouched_zeros(*shape, dtype=torch.bfloat16)
        engine.executor.first.on_aux_states = self._file_states

    @property
    def bytes_in_progress(self) -> int:
        rows = sum(request.length for request in self._engine.scheduler.cache_manager.running)
        return rows * self._states[0].nbytes

    def questions(self, count: int) -> list[list[int]]:
        requests = [self._ask() for _ in range(count)]
        for _ in self._engine.run(requests):
            pass
        return [self._as_prompt(request) for request in requests]

    def examples(
        self, prompts: Iterator[list[int]] | None, keep_going: Callable[[], bool]
    ) -> Iterator[Example]:
        """Without prompts, it writes its own. At the end it also yields unfinished responses."""
        scheduler = self._engine.scheduler
        responses: set[Request] = set()

        def respond(prompt: list[int]) -> None:
            responses.add(request := self._request(prompt, RESPONSE))
            scheduler.add(request)

        def start_one() -> None:
            if prompts is None:
                scheduler.add(self._ask())
            elif prompt := next(prompts, None):
                respond(prompt)

        for _ in range(self._engine.capacity.slots):
            start_one()
        while scheduler.has_requests and (keep_going() or not any(map(_teaches, responses))):
            for request in filter(lambda each: each.finish_reason, self._engine.step()):
                if request not in responses:
                    respond(self._as_prompt(request))
                    continue
                responses.remove(request)
                start_one()
                if _teaches(request):
                    yield self._example(request)
                    if not keep_going():
                        break
        for request in list(scheduler.cache_manager.running):
            if request in responses and _teaches(request) and not request.is_prefilling:
                yield self._example(request)

    def _ask(self) -> Request:
        return self._request(self._turn.opening(next(self._seeds)), QUESTION)

    def _request(self, prompt: list[int], params: SamplingParams) -> Request:
        [request] = self._engine.make_requests(prompt, params.replace(seed=next(self._seeds)))
        return request

    def _as_prompt(self, question: Request) -> list[int]:
        return self._turn.as_prompt(question, self._engine.capacity.context)

    def _file_states(self, step: Step, exports: Intermediates) -> None:
        with torch_on_one_thread():
            states = torch.stack([exports[name] for name in self._names], dim=1)
            self._states[self._buffers.kv_slots[: step.num_tokens].cpu()] = states.bfloat16().cpu()

    def _example(self, request: Request) -> Example:
        """Call it before the next step is planned, which may reuse the slot's block table."""
        positions, size = torch.arange(request.length - 1), self._buffers.block_size
        blocks = self._buffers.block_tables[request.slot].cpu()[positions // size]
        with torch_on_one_thread():
            states = self._states[blocks * size + positions % size]
        return Example(torch.tensor(request.tokens), states, request.prompt_length)


def _teaches(request: Request) -> bool:
    """A response needs two tokens to train on: one to draft from, and one to check against."""
    return request.num_generated >= 2
