"""Responses with the target's hidden states, on disk. Only those in use are in memory."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from outrider.training.workspace import writing

logger = logging.getLogger("outrider")

EXAMPLES_PER_SHARD = 32


@dataclass
class Example:
    tokens: Tensor  # [length]
    states: Tensor  # [length - 1, the auxiliary states and then the last layer's output, width]
    prompt_length: int

    @property
    def response(self) -> Tensor:
        return self.tokens[self.prompt_length :]


class Corpus:
    """A shard appears whole or not at all, so an interruption loses at most one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: list[tuple[Path, int]] = []
        self._unsaved: list[Example] = []
        self.num_bytes = 0
        for path in sorted(folder.glob("examples-*.safetensors")):
            try:
                self._index(path)
            except SafetensorError:  # as after a power cut
                logger.warning("%s is damaged, so its responses will be written again", path)
                path.unlink()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Example:
        path, number = self._places[index]
        with safe_open(path, "pt") as file:
            tokens = file.get_tensor(f"{number}.tokens")
            states = file.get_tensor(f"{number}.states")
            return Example(tokens, states, int(file.get_tensor("prompt_lengths")[number]))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def unsaved_bytes(self) -> int:
        return sum(example.states.nbytes for example in self._unsaved)

    def add(self, example: Example) -> bool:
        """Returns whether that completed a shard."""
        self._unsaved.append(example)
        if len(self._unsaved) == EXAMPLES_PER_SHARD:
            self.flush()
        return not self._unsaved

    def flush(self) -> None:
        if not self._unsaved:
            return
        tensors = {"prompt_lengths": torch.tensor([each.prompt_length for each in self._unsaved])}
        for number, example in enumerate(self._unsaved):
            tensors |= {f"{number}.tokens": example.tokens, f"{number}.states": example.states}
        names = (self._folder / f"examples-{n:08}.safetensors" for n in count(len(self)))
        path = next(each for each in names if not each.exists())
        with writing(path) as partial:
            save_file(tensors, partial)
        self._index(path)
        self._unsaved.clear()

    def _index(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            [size] = file.get_slice("prompt_lengths").get_shape()
        self._places += [(path, number) for number in range(size)]
        self.num_bytes += path.stat().st_size
