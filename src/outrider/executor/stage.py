"""One slice of the model's layers. The last stage also samples."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Step, StepResult
from outrider.distributed.group import Group
from outrider.executor import messages
from outrider.executor.messages import Loaded, RankSpec, StoreKeys
from outrider.executor.stale import LastSamples
from outrider.kv_transfer.identity import Fingerprints, head_fingerprint, layer_fingerprints
from outrider.kv_transfer.mover import HEAD_LAYER
from outrider.kv_transfer.worker import StageTransfers, open_transfers
from outrider.modeling.decoder import AroundLayer
from outrider.ops import create_backend
from outrider.progress import Advance
from outrider.runner.runner import Runner
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Sampler
from outrider.speculation.head import HeadDrafter


class Stage:
    def __init__(self, spec: RankSpec) -> None:
        self.spec = spec
        self.ops = create_backend(spec.options.backend, spec.device, spec.threads)
        members = spec.options.ranks_per_stage
        self.group = Group(spec.member, members, self.ops.device) if members > 1 else None
        self.runner = Runner(spec.source, spec.layers, self.ops, spec.options, self.group)
        self.is_last = self.runner.model.is_last(spec.layers)
        self._options = spec.options
        self.incoming = self.runner.model.intermediate_widths(spec.layers.start)
        self.outgoing = self.runner.model.intermediate_widths(spec.layers.stop)
        self.drafter = None
        if spec.head:
            head = spec.head.declare(spec.source, self.runner.model)
            self.drafter = HeadDrafter(spec.head, head, self.runner, spec.options)
        self._runners = [self.runner, self.drafter] if self.drafter else [self.runner]
        self._last_samples = LastSamples()
        self._fingerprints: Fingerprints = {}
        self._head_fingerprint = b""
        self.transfers: StageTransfers | None = None
        self.on_aux_states: Callable[[Step, Intermediates], None] | None = (
            None  # how training sees them
        )

    @property
    def is_asynchronous(self) -> bool:
        return self.ops.device.type != "cpu"

    @property
    def files(self) -> list[Path]:
        return [path for runner in self._runners for path in runner.files]

    def load(self, advance: Advance) -> None:
        stores = self._options.kv_transfer_config and self.spec.member == 0
        if stores:
            self._fingerprints = layer_fingerprints(self.spec.source, self.runner)
        for runner in self._runners:
            runner.load(advance)
        # Or the old weights' rows would be stored under the new ones' name.
        if stores and self._fingerprints != layer_fingerprints(self.spec.source, self.runner):
            raise ValueError("the model's files changed while they were loading; start again")
        if stores and self.spec.head and self.drafter:
            self._head_fingerprint = head_fingerprint(self.spec.head, self.drafter)

    def memory_report(self) -> Loaded:
        budget = self._options.kv_cache_memory_bytes or self.ops.cache_budget(
            self._options.gpu_memory_utilization, lambda: self.runner.profile_run(self._options)
        )
        per_token = sum(runner.cache_bytes_per_token for runner in self._runners)
        per_slot = sum(runner.cache_bytes_per_slot for runner in self._runners)
        return Loaded(per_token, budget, per_slot, self._fingerprints, self._head_fingerprint)

    def allocate(self, capacity: Capacity, grammars: Grammars | None = None) -> None:
        self.runner.allocate(capacity)
        if self.drafter:
            self.drafter.allocate(capacity, grammars)
        self._sampler = Sampler(self.ops, capacity.context, grammars)
        row_bytes = sum(self.incoming.values()) * torch.float32.itemsize
        self.max_message_bytes = messages.MAX_STEP_BYTES + capacity.tokens * row_bytes

    def open_store(self, keys: StoreKeys | None) -> None:
        if keys is None:
            return
        if not self._fingerprints.items() <= keys.fingerprints.items():
            raise ValueError(
                "its weights or its processor are not those that the engine began with"
            )
        self.transfers = open_transfers(self.spec, keys, self.runner, self.drafter, self.group)

    def forward(self, step: Step, received: Intermediates) -> Intermediates:
        """Runs a step on any stage but the last."""
        started = time.perf_counter()
        with self._moving(step) as around:
            tensors = self._run(step, received, around)
        if self.is_asynchronous:
            torch.get_device_module(self.ops.device).current_stream(self.ops.device).synchronize()
        step.busy_seconds.append(time.perf_counter() - started)
        return tensors

    def begin(self, step: Step, received: Intermediates) -> Callable[[], StepResult]:
        """Runs a step on the last stage, as far as it can without waiting for an accelerator.
        What it returns does the rest, and has to be called before the next step begins."""
        if not step.spans:
            self.forward(step, received)  # it only flushes the store
        if not step.spans or self._last_samples.rules_out(step):
            return lambda: StepResult(step.number, [], step.busy_seconds, [], step.store_errors)
        started, rounds = time.perf_counter(), []
        self._last_samples.fill_in(step)
        with self._moving(step) as around:
            taps = dict(self._run(step, received, around))
            samples = self._sampler.draw(step.spans, taps.pop("logits"))
            if self.drafter:
                with (around or nullcontext)(HEAD_LAYER):
                    rounds = self.drafter.follow(step.spans, samples, taps)

        def finish() -> StepResult:
            results = samples.results()
            self._last_samples.note(step, results)
            if self.on_aux_states:
                self.on_aux_states(step, taps)
            for span, result in zip(step.spans, results):
                result.first_bad = span.transfer.first_bad if span.transfer else None
            busy = [*step.busy_seconds, time.perf_counter() - started]
            return StepResult(step.number, results, busy, rounds, step.store_errors)

        return finish

    def assist(self) -> None:
        """Waits for the stage's first member to begin a step, and does this member's part."""
        assert self.group
        step, received = messages.decode_handoff(self.group.share(None), self.incoming)
        with self._moving(step) as around:
            self._run(step, received, around)

    def _moving(self, step: Step) -> AbstractContextManager[AroundLayer | None]:
        return self.transfers.during(step) if self.transfers else nullcontext()

    def _run(
        self, step: Step, received: Intermediates, around: AroundLayer | None
    ) -> Intermediates:
        if self.group and self.spec.member == 0:
            self.group.share(messages.encode_handoff(step, received, self.incoming))
        return self.runner.run(step.spans, received, around) if step.spans else {}
