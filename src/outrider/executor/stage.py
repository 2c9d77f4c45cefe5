"""One slice of the model's layers. The last stage also samples."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from outrider.config.options import CPU_CACHE_SHARE
from outrider.core.batch import Capacity, Intermediates
from outrider.core.spans import Step, StepResult
from outrider.executor import messages
from outrider.executor.messages import Loaded, RankSpec
from outrider.executor.plan import Plan
from outrider.executor.stale import LastSamples
from outrider.kv_transfer.identity import Fingerprints, layer_fingerprints
from outrider.kv_transfer.mover import HEAD_LAYER
from outrider.kv_transfer.worker import StageTransfers, StoreKeys, open_transfers
from outrider.modeling.decoder import AroundLayer
from outrider.ops import create_backend
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars
from outrider.sampling.sampler import Sampler


class Stage:
    """One rank's part of a stage."""

    def __init__(self, plan: Plan, spec: RankSpec) -> None:
        self.spec, self.options = spec, plan.options
        self.ops = create_backend(plan.options.backend, spec.device, spec.threads, spec.seat)
        model, layers = plan.declare(spec.rank, self.ops.device), plan.stages[spec.stage]
        self.runner, self.drafter = self._held = plan.rank_model(model, layers)
        host = (
            create_backend("cpu", "cpu", spec.threads, spec.seat) if self.runner.on_host else None
        )
        for runner in self._held.runners:
            runner.bind(self.ops, host)
        self.group = model.peers.stage if model.peers.stage.size > 1 else None
        self.is_last = model.is_last(layers)
        self.incoming, self.outgoing = self.runner.incoming, self.runner.outgoing
        self._follower = self.drafter if plan.drafter and plan.drafter.on_last_stage else None
        self._last_samples = LastSamples()
        self._fingerprints: tuple[Fingerprints, Fingerprints] = {}, {}
        self.transfers: StageTransfers | None = None
        self.on_aux_states: Callable[[Step, Intermediates], None] | None = None  # for training

    @property
    def is_asynchronous(self) -> bool:
        return self.ops.device.type != "cpu"

    @property
    def files(self) -> list[Path]:
        return [path for runner in self._held.runners for path in runner.files]

    def load(self, advance: Advance) -> None:
        self._fingerprints = self._take_fingerprints()
        for runner in self._held.runners:
            runner.load(advance)
        # Or the old weights' rows would be stored under the new ones' name.
        if self._fingerprints != self._take_fingerprints():
            raise ValueError("the model's files changed while they were loading; start again")

    def _take_fingerprints(self) -> tuple[Fingerprints, Fingerprints]:
        if self.spec.rank or not self.options.kv_transfer_config:
            return {}, {}
        return layer_fingerprints(self.runner), self.drafter.fingerprints() if self.drafter else {}

    def memory_report(self) -> Loaded:
        budget = self.options.kv_cache_memory_bytes or self.ops.cache_budget(
            self.options.gpu_memory_utilization, self.runner.profile_run
        )
        mapped = sum(runner.mapped_bytes for runner in self._held.runners)
        excess = 0 if self.options.kv_cache_memory_bytes else int(mapped * CPU_CACHE_SHARE)
        return Loaded(self._held.footprint, budget, *self._fingerprints, overstated_by=excess)

    def allocate(self, capacity: Capacity, grammars: Grammars | None = None) -> None:
        self.runner.allocate(capacity)
        if self.drafter:
            self.drafter.allocate(capacity, grammars)
        self._sampler = Sampler(self.ops, capacity.context, grammars)
        row_bytes = sum(self.incoming.values()) * torch.float32.itemsize
        self.max_message_bytes = messages.MAX_STEP_BYTES + capacity.tokens * row_bytes

    def open_store(self, keys: StoreKeys | None) -> None:
        if keys is None or (config := self.options.kv_transfer()) is None:
            return
        if not self._fingerprints[0].items() <= keys.fingerprints.items():
            raise ValueError(
                "its weights or its processor are not those that the engine began with"
            )
        head = self._follower.runner if self._follower and len(keys.models) > 1 else None
        self.transfers = open_transfers(config, keys, self.runner, head)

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
        prepared = self._sampler.prepare(step)
        if not step.spans or self._last_samples.rules_out(step):
            return lambda: StepResult(
                step.number, [], step.busy_seconds, [], step.store_errors, prepared
            )
        started, rounds = time.perf_counter(), []
        self._last_samples.fill_in(step)
        with self._moving(step) as around:
            exports = dict(self._run(step, received, around))
            samples = self._sampler.draw(step.spans, exports.pop("logits"))
            if self._follower:
                with (around or nullcontext)(HEAD_LAYER):
                    rounds = self._follower.follow(step.spans, samples, exports)

        def finish() -> StepResult:
            results = samples.results()
            self._last_samples.note(step, results)
            if self.on_aux_states:
                self.on_aux_states(step, exports)
            for span, result in zip(step.spans, results):
                result.first_bad = span.transfer.first_bad if span.transfer else None
            busy = [*step.busy_seconds, time.perf_counter() - started]
            return StepResult(step.number, results, busy, rounds, step.store_errors, prepared)

        return finish

    def assist(self) -> None:
        """Waits for the stage's first rank to begin a step, and does this rank's part."""
        assert self.group
        step, received = messages.decode_handoff(self.group.broadcast(None), self.incoming)
        with self._moving(step) as around:
            self._run(step, received, around)

    def _moving(self, step: Step) -> AbstractContextManager[AroundLayer | None]:
        return self.transfers.during(step) if self.transfers else nullcontext()

    def _run(
        self, step: Step, received: Intermediates, around: AroundLayer | None
    ) -> Intermediates:
        if self.group and self.spec.rank == 0:
            self.group.broadcast(messages.encode_handoff(step, received, self.incoming))
        return self.runner.run(step.spans, received, around) if step.spans else {}
