"""The parts of the target that training needs: its embedding, final norm and output head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from outrider.layers.weights import Weight
from outrider.loading.tensors import TensorReader
from outrider.runner.source import ModelSource
from outrider.training.corpus import Corpus


@dataclass
class Teacher:
    embedding: Tensor
    norm: Tensor
    epsilon: float
    target_ids: Tensor  # the draft vocabulary, ascending
    head: Tensor  # the output head's rows for those
    draft_ids: Tensor  # by target id; -1 for a token that is left out

    @classmethod
    def load(cls, source: ModelSource, target_ids: Tensor, device: torch.device) -> "Teacher":
        model, reader = source.declare(), TensorReader(source.index)

        def read(weight: Weight) -> Tensor:
            [(name, shape)] = weight.shapes().items()
            return reader.read(name, shape)

        assert model.norm
        draft_ids = torch.full((model.vocab_size,), -1)
        draft_ids[target_ids] = torch.arange(len(target_ids))
        return cls(
            read(model.embedding.whole).to(device, copy=True),
            read(model.norm).to(device, torch.float32, copy=True),
            model.norm.epsilon,
            target_ids.to(device),
            read(model.lm_head.whole)[target_ids].to(device, torch.float32) * model.logit_scale,
            draft_ids.to(device),
        )

    def features(self, last_layer_output: Tensor) -> Tensor:
        return rms_norm(last_layer_output, self.norm.shape, self.norm, self.epsilon)


def commonest_tokens(corpus: Corpus, vocab_size: int, count: int) -> Tensor:
    """Ties go to the lower id, which in a BPE vocabulary is the commoner token elsewhere."""
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for example in corpus:
        counts.index_add_(0, example.response, torch.ones_like(example.response))
    return counts.argsort(descending=True, stable=True)[:count].sort().values
