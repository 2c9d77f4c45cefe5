"""A request's tokens and its place in the cache: what the scheduler and drafters both see."""

from collections.abc import Collection

from outrider.core.spans import NewRequest
from outrider.sampling_params import SamplingParams


class Sequence:
    def __init__(
        self, prompt: list[int], params: SamplingParams, noise_key: int, stop_ids: Collection[int]
    ) -> None:
        self.params = params
        self.noise_key = noise_key
        self.stop_ids = stop_ids
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)  # the accepted tokens, then the drafts in flight
        self.length = len(prompt)  # how many are accepted
        self.slot = -1
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of the leading blocks that accepted tokens fill

    @property
    def num_generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def num_drafts(self) -> int:
        return len(self.tokens) - self.length

    def new_request(self, **changes: object) -> NewRequest:
        # The key stands for the seed, which may be too long to encode; text is no stage's concern.
        params = self.params.replace(seed=None, stop=None, **changes)
        accepted = self.tokens[: self.length]
        return NewRequest(params, self.noise_key, accepted, self.prompt_length, list(self.stop_ids))
