"""Gradient descent, with a learning rate that follows the time left."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from outrider import resources
from outrider.runner.source import ModelSource
from outrider.training.corpus import Corpus, Example
from outrider.training.recipe import Recipe, layer_config
from outrider.training.student import Pack, Student
from outrider.training.teacher import Teacher, commonest_tokens
from outrider.training.workspace import writing

# The learning rate holds, and then falls to zero over this last share of the time.
DECAY_SHARE = 0.7
FEATURE_WEIGHT = 1.0
EXAMPLES_AT_A_TIME = 16
REGRESSION_ROWS = 100_000


class Fitting:
    def __init__(
        self, source: ModelSource, corpus: Corpus, device: torch.device, context: int
    ) -> None:
        self.layer = layer_config(source)
        self.response_tokens = sum(len(example.response) for example in corpus)
        self._recipe = recipe = Recipe.scaled_to(self.response_tokens, self.layer["hidden_size"])
        kept = commonest_tokens(corpus, self.layer["vocab_size"], recipe.draft_vocab_size)
        self.teacher = Teacher.load(source, kept, device)
        self._corpus, self._device = corpus, device
        self._has_bfloat16 = device.type != "cpu" or resources.has_bfloat16()

        sample = Pack.of(list(itertools.islice(corpus, EXAMPLES_AT_A_TIME)), device)
        # Of responses only: a text's first position has activations thousands of times the rest.
        tap_scales = (sample.aux_states[sample.in_response].square().mean(0) + 1e-8).rsqrt()
        features = self.teacher.features(sample.last_layer[sample.in_response])
        self._feature_variance = features.var(0, correction=0).mean() + 1e-8
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.student = Student(self.layer, self.teacher, tap_scales).prepare(context, device)
        self.student.regress(self._packs_for_regression())
        self._optimizer = torch.optim.AdamW(
            self.student.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True
        )
        self.updates = 0
        self.examples_seen = 0
        self._examples = self._shuffled()

    def update(self, time_share_used: float) -> float:
        """One update. Returns the share of first drafts that were the target's likeliest."""
        recipe = self._recipe
        self.updates += 1
        warm_up, decay = self.updates / recipe.warm_up_updates, (1 - time_share_used) / DECAY_SHARE
        schedule = min(1, warm_up, decay)
        self._optimizer.param_groups[0]["lr"] = recipe.learning_rate * max(schedule, 0)
        with torch.autocast(self._device.type, torch.bfloat16, self._has_bfloat16):
            loss, agreement = self._loss(self._next_pack())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return agreement

    def save(self, path: Path) -> None:
        state = {
            "student": self.student.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "counts": (self.updates, self.examples_seen),
        }
        with writing(path) as partial:
            torch.save(state, partial)

    def restore(self, path: Path) -> None:
        state = torch.load(path, self._device, weights_only=True)
        self.student.load_state_dict(state["student"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.updates, self.examples_seen = state["counts"]

    def _loss(self, pack: Pack) -> tuple[Tensor, float]:
        """Cross-entropy against the target's distribution, and the distance to the hidden state
        behind it, which says far more about each token."""
        features = self.teacher.features(pack.last_layer)
        losses, agreements = [], []
        wanted = features.new_zeros(len(features), len(self.teacher.head))
        logits = features[pack.in_response] @ self.teacher.head.T
        wanted[pack.in_response] = logits.float().softmax(-1)
        for draft in self.student.unroll(pack, self._recipe.steps):
            distribution = wanted[draft.rows]
            distance = (draft.features - features[draft.rows]).square().mean(-1).sum()
            losses.append(
                cross_entropy(draft.logits, distribution, reduction="sum")
                + FEATURE_WEIGHT * distance / self._feature_variance
            )
            agreements.append(draft.logits.argmax(-1) == distribution.argmax(-1))
        return torch.stack(losses).sum() / len(agreements[0]), float(agreements[0].float().mean())

    def _packs_for_regression(self) -> Iterator[Pack]:
        """A tenth of a large corpus is plenty, and takes a few percent of the time."""
        rows_left = max(REGRESSION_ROWS, self.response_tokens // 10)
        for start in range(0, len(self._corpus), EXAMPLES_AT_A_TIME):
            indices = range(start, min(start + EXAMPLES_AT_A_TIME, len(self._corpus)))
            yield (pack := Pack.of([self._corpus[index] for index in indices], self._device))
            if (rows_left := rows_left - len(pack.starts)) <= 0:
                return

    def _next_pack(self) -> Pack:
        examples: list[Example] = []
        while sum(len(example.states) for example in examples) < self._recipe.rows_per_update:
            examples.append(next(self._examples))
        return Pack.of(examples, self._device)

    def _shuffled(self) -> Iterator[Example]:
        while True:
            epoch, done = divmod(self.examples_seen, len(self._corpus))
            order = Random(epoch).sample(range(len(self._corpus)), len(self._corpus))
            for index in order[done:]:
                self.examples_seen += 1
                yield self._corpus[index]
