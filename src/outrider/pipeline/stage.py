"""One slice of the model's layers. The last stage also samples."""

import time
from collections.abc import Callable

import torch

from outrider.backends import create_backend
from outrider.batch import Bundle, Capacity
from outrider.distributed.group import Group
from outrider.models.runner import Runner
from outrider.pipeline import messages
from outrider.pipeline.messages import Loaded, StageSpec
from outrider.pipeline.stale import Foresight
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Sampler
from outrider.spans import Step, StepResult
from outrider.speculation.head import HeadDrafter


class Stage:
    def __init__(self, spec: StageSpec) -> None:
        self.spec = spec
        self.ops = create_backend(spec.options.backend, spec.device, spec.threads)
        members = spec.options.ranks_per_stage
        self.group = Group(spec.member, members, self.ops.device) if members > 1 else None
        self.runner = Runner(spec.source, spec.layers, self.ops, spec.options, self.group)
        self.is_last = self.runner.model.is_last(spec.layers)
        self._options = spec.options
        self.incoming = self.runner.model.bundle_widths(spec.layers.start)
        self.outgoing = self.runner.model.bundle_widths(spec.layers.stop)
        self.drafter = None
        if spec.head:
            head = spec.head.declare(spec.source, self.runner.model)
            self.drafter = HeadDrafter(spec.head, head, self.runner, spec.options)
        self._runners = [self.runner, self.drafter] if self.drafter else [self.runner]
        self._foresight = Foresight()
        self.on_taps: Callable[[Step, Bundle], None] | None = None  # how training sees them

    def load(self, advance: Advance) -> None:
        for runner in self._runners:
            runner.load(advance)

    def memory_report(self) -> Loaded:
        budget = self._options.kv_cache_memory_bytes or self.ops.cache_budget(
            self._options.gpu_memory_utilization, lambda: self.runner.rehearse(self._options)
        )
        per_token = sum(runner.cache_bytes_per_token for runner in self._runners)
        return Loaded(per_token, budget, sum(each.cache_bytes_per_seat for each in self._runners))

    def allocate(self, capacity: Capacity, grammars: Grammars | None = None) -> None:
        self.runner.allocate(capacity)
        if self.drafter:
            self.drafter.allocate(capacity, grammars)
        self._sampler = Sampler(self.ops, capacity.context, grammars)
        row_bytes = sum(self.incoming.values()) * torch.float32.itemsize
        self.max_message_bytes = messages.MAX_STEP_BYTES + capacity.tokens * row_bytes

    def forward(self, step: Step, received: Bundle) -> Bundle:
        """Runs a step on any stage but the last."""
        started = time.perf_counter()
        bundle = self._run(step, received)
        if (device := self.ops.device).type != "cpu":
            torch.get_device_module(device).current_stream(device).synchronize()
        step.busy_seconds.append(time.perf_counter() - started)
        return bundle

    def finish(self, step: Step, received: Bundle) -> StepResult:
        """Runs a step on the last stage."""
        if self._foresight.rules_out(step):
            return StepResult(step.number, [], step.busy_seconds)
        started = time.perf_counter()
        taps = dict(self._run(step, received))
        samples = self._sampler.draw(step.spans, taps.pop("logits"))
        rounds = self.drafter.follow(step.spans, samples, taps) if self.drafter else []
        results = samples.results()  # the step's one wait for an accelerator
        self._foresight.note(step, results)
        if self.on_taps:
            self.on_taps(step, taps)
        busy = [*step.busy_seconds, time.perf_counter() - started]
        return StepResult(step.number, results, busy, rounds)

    def assist(self) -> None:
        """Waits for the stage's first member to begin a step, and does this member's part."""
        assert self.group
        self._run(*messages.decode_handoff(self.group.share(None), self.incoming))

    def _run(self, step: Step, received: Bundle) -> Bundle:
        if self.group and self.spec.member == 0:
            self.group.share(messages.encode_handoff(step, received, self.incoming))
        return self.runner.run(step.spans, received)
