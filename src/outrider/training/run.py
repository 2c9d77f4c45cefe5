"""A whole run: write responses, fit a draft head to them, and try it in the engine."""

import gc
import hashlib
import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from random import Random

import torch

from outrider import resources
from outrider.config.options import EngineOptions
from outrider.engine.engine import Engine
from outrider.executor.plan import plan_model
from outrider.loading.repository import Repository
from outrider.ops import rank_devices
from outrider.outputs import Stats
from outrider.progress import milestones
from outrider.runner.source import ModelSource, open_model
from outrider.sampling_params import SamplingParams
from outrider.speculation.eagle3 import default_aux_layers
from outrider.training.corpus import Corpus
from outrider.training.export import save_head
from outrider.training.fitting import Fitting
from outrider.training.workspace import Workspace
from outrider.training.writer import Writer

logger = logging.getLogger("outrider")

# Shares of the time. Fitting gets what is left between these two.
WRITING_SHARE, TRIAL_SHARE = 0.55, 0.02
CONTEXT = 1024  # unless max_model_len is set
HELD_OUT, RESPONSES_PER_PROMPT = 16, 8
CHECKPOINT_SECONDS = 120
TRIAL_DRAFTS = 3
LEAST_TOKENS = 500  # in responses


@dataclass
class Budget:
    seconds: float
    disk_bytes: int
    spent: float  # seconds, before the run was set up


class TrainingRun:
    def __init__(
        self, options: EngineOptions, output: Path, prompts: list[list[int]] | None, budget: Budget
    ) -> None:
        self._source = open_model(Repository.of(options), options)
        self._options = _sized_for_training(options, self._source)
        self._output, self._budget = output, budget
        self._prompts = prompts and self._usable(prompts)
        self._aux_layers = default_aux_layers(self._source.config["num_hidden_layers"])
        run = {
            "model": Path(options.model).name,
            "config": _digest(sorted(self._source.config.items())),
            "prompts": _digest(self._prompts),
        }
        self._work = Workspace(output, run, budget.spent)
        self._work.save()
        self._corpus = Corpus(self._work.folder)
        self._load_seconds = 0.0

    def run(self) -> Stats:
        """Returns how the draft head did on the held-out prompts."""
        if self._work.state.fitting_since is None:
            self._write()
            if (tokens := sum(len(each.response) for each in self._corpus)) < LEAST_TOKENS:
                raise ValueError(
                    f"the model wrote only {tokens} tokens, and a head needs at least "
                    f"{LEAST_TOKENS}; run this again with more --minutes, --max-disk-gb or prompts"
                )
            gc.collect()  # the engine's memory is needed for fitting
            self._work.state.fitting_since = self._work.seconds
            self._work.save()
        self._fit(self._work.state.fitting_since)
        stats = self._try_out()
        shutil.rmtree(self._work.folder)
        return stats

    def _usable(self, prompts: list[list[int]]) -> list[list[int]]:
        context = self._options.max_model_len or CONTEXT
        distinct = [list(each) for each in dict.fromkeys(map(tuple, prompts))]
        usable = [prompt for prompt in distinct if 0 < len(prompt) < context - 16]
        if skipped := len(distinct) - len(usable):
            logger.warning(
                "%d prompts are empty or too long for max_model_len (%d)", skipped, context
            )
        if len(usable) < 2:
            raise ValueError("--prompts: at least two different prompts have to fit max_model_len")
        return Random(0).sample(usable, len(usable))

    def _write(self) -> None:
        before = self._work.seconds
        aux_layers = [*self._aux_layers, self._source.config["num_hidden_layers"]]
        with closing(Engine(self._options, aux_layers)) as engine:
            self._load_seconds = self._work.seconds - before
            self._write_with(engine)

    def _write_with(self, engine: Engine) -> None:
        work, corpus = self._work, self._corpus
        writer = Writer(engine, first_seed=len(corpus) << 20)
        prompts: Iterator[list[int]] | None = None
        if self._prompts:
            count = min(HELD_OUT, max(1, len(self._prompts) // 10))
            work.state.held_out, rest = self._prompts[:count], self._prompts[count:]
            repeated = itertools.chain.from_iterable([rest] * RESPONSES_PER_PROMPT)
            prompts = itertools.islice(repeated, len(corpus), None)
        elif not work.state.held_out:
            work.state.held_out = writer.questions(HELD_OUT)
        deadline = self._budget.seconds * WRITING_SHARE

        def share_done() -> float:
            stored = corpus.num_bytes + corpus.unsaved_bytes + writer.bytes_in_progress
            return max(work.seconds / deadline, stored / self._budget.disk_bytes)

        with milestones("Writing responses") as report:
            for example in writer.examples(prompts, lambda: share_done() < 1):
                if example.tokens[: example.prompt_length].tolist() in work.state.held_out:
                    continue
                if corpus.add(example):
                    work.save()
                report(share_done(), f"{engine.scheduler.stats.generated_tokens:,} tokens")
        corpus.flush()

    def _fit(self, began: float) -> None:
        work, options = self._work, self._options
        torch.set_num_threads(options.num_threads or resources.usable_cores())
        device = torch.device(rank_devices(options, range(1))[0][0])
        fitting = Fitting(self._source, self._corpus, device, options.max_model_len or CONTEXT)
        if work.checkpoint.exists():
            try:
                fitting.restore(work.checkpoint)
            except (RuntimeError, EOFError, OSError, UnpicklingError):  # as after a power cut
                logger.warning("%s is damaged, so the fitting starts over", work.checkpoint)
        deadline = self._budget.seconds * (1 - TRIAL_SHARE) - 2 * self._load_seconds
        agreement = 0.0
        with milestones("Fitting the head") as report:
            while work.seconds < deadline or fitting.updates == 0:
                share = (
                    (work.seconds - began) / (deadline - began) if work.seconds < deadline else 0
                )
                latest = fitting.update(share)
                agreement += (latest - agreement) * (0.02 if agreement else 1)
                passes = fitting.examples_seen / len(self._corpus)
                report(share, f"pass {passes:.1f}, {agreement:.0%} of first drafts right")
                if work.seconds > work.state.seconds + CHECKPOINT_SECONDS:
                    fitting.save(work.checkpoint)
                    work.save()
        tokens = f"{fitting.response_tokens:,}"
        logger.info("fitted in %d updates on %s tokens", fitting.updates, tokens)
        architectures = self._source.config["architectures"] or []
        verifier = {"name_or_path": options.model, "architectures": architectures}
        student, teacher = fitting.student, fitting.teacher
        save_head(self._output, student, teacher, fitting.layer, self._aux_layers, verifier)

    def _try_out(self) -> Stats:
        drafter = {"method": "eagle3", "model": str(self._output), "adaptive": False}
        drafter["num_speculative_tokens"] = TRIAL_DRAFTS
        params = SamplingParams(temperature=0, max_tokens=128, min_tokens=TRIAL_DRAFTS + 2)
        with closing(Engine(self._options.replace(speculative_config=drafter))) as engine:
            stats, prompts = engine.scheduler.stats, self._work.state.held_out
            for _ in engine.run([engine.make_requests(prompt, params)[0] for prompt in prompts]):
                if self._work.seconds > self._budget.seconds - 2 and stats.draft_rounds >= 100:
                    break
        return stats


def _sized_for_training(options: EngineOptions, source: ModelSource) -> EngineOptions:
    """Hidden states are kept for every KV slot, so the cache is no larger than a batch needs."""
    if (model := source.declare()).norm is None:  # the teacher's logits follow from it
        raise ValueError(f"no head can be trained for {model.config.model_type}; use its MTP layer")
    context = options.max_model_len or min(CONTEXT, model.rope.default_context)
    kv_slots = options.max_num_seqs * min(context, 512) + 2 * context
    plan = plan_model(source, options.replace(max_model_len=context)).partitioned()
    per_token, per_window_token, per_slot = plan.rank_models()[0].footprint
    needed = kv_slots * (per_token + per_window_token) + 2 * options.max_num_seqs * per_slot
    cache_bytes = options.kv_cache_memory_bytes or int(needed)
    return options.replace(max_model_len=context, kv_cache_memory_bytes=cache_bytes)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
