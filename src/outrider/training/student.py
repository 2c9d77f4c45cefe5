"""The draft head as a PyTorch module, unrolled over the steps of a chain of drafts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from outrider.layers.rope import Rope, RopeSettings
from outrider.training.corpus import Example
from outrider.training.teacher import Teacher

ROPE_THETA = 10_000.0
SELF_ATTENTION_GAIN = 1.2
STATE_SIZE = 4.0
RIDGE = 0.01


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())  # like its weight, whatever autocast has made of `x`


@dataclass
class Pack:
    """Examples end to end. Row i holds position i's states, and the token after it."""

    aux_states: Tensor
    last_layer: Tensor
    next_token: Tensor
    positions: Tensor
    rows_left: Tensor  # after this one, in its example
    in_response: Tensor  # whether `next_token` was generated

    @property
    def starts(self) -> Tensor:
        """The rows that a chain of drafts would start from, and whose outcome is known."""
        return (self.in_response & (self.rows_left > 0)).nonzero().flatten()

    @classmethod
    def of(cls, examples: list[Example], device: torch.device) -> "Pack":
        def columns(example: Example) -> tuple[Tensor, ...]:
            positions = torch.arange(len(example.states))
            return (
                example.states[:, :-1].flatten(1).float(),
                example.states[:, -1].float(),
                example.tokens[1:],
                positions,
                positions.flip(0),
                positions + 1 >= example.prompt_length,
            )

        return cls(*(torch.cat(parts).to(device) for parts in zip(*map(columns, examples))))


@dataclass
class Prediction:
    """One step of the chains: `features` and `logits` should be the target's at `rows`."""

    rows: Tensor
    features: Tensor
    logits: Tensor


class Student(nn.Module):
    """Its output head is the target's, frozen: that saves a third of the work on it, and the
    little text that a CPU can write would not improve it."""

    tap_scales: Tensor  # of the auxiliary states; saved checkpoints have it under this name

    def __init__(self, layer: dict[str, Any], teacher: Teacher, tap_scales: Tensor) -> None:
        super().__init__()
        width, inner, epsilon = layer["hidden_size"], layer["intermediate_size"], teacher.epsilon
        self._teacher, self._head_size = teacher, layer["head_dim"]
        heads = layer["num_attention_heads"] * self._head_size
        # Hidden states differ a thousandfold between dimensions. Training sees them levelled.
        self.register_buffer("tap_scales", tap_scales)
        self.fc = nn.Linear(len(tap_scales), width, bias=False)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm, self.norm = (
            RMSNorm(width, epsilon) for _ in range(4)
        )
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(2 * width, heads, False) for _ in "qkv")
        self.o_proj = nn.Linear(heads, width, bias=False)
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)
        self._rope = Rope(RopeSettings(ROPE_THETA), self._head_size, 1)
        self._initialize(width)

    @torch.no_grad()
    def _initialize(self, width: int) -> None:
        """The new token reaches the output only through attention. So each row starts out looking
        at itself, as equal query and key weights make it, with its token for a value."""
        self.q_proj.weight.normal_(std=SELF_ATTENTION_GAIN * (2 * width) ** -0.5)
        self.k_proj.weight.copy_(self.q_proj.weight)
        values = self.v_proj.weight.zero_()[:, :width]
        values.copy_(nn.init.orthogonal_(torch.empty_like(values)))
        self.down_proj.weight.zero_()
        self.norm.weight.copy_(self._teacher.norm)

    @torch.no_grad()
    def regress(self, packs: Iterable[Pack]) -> None:
        """Starts from the best linear estimate of the target's next hidden state, given its inputs
        and the new token. Gradient descent would take most of a short run to get this far."""
        widths = [self.fc.in_features, self.o_proj.in_features]
        gram = self.fc.weight.new_zeros(sum(widths), sum(widths))
        cross, count = gram.new_zeros(len(gram), self.fc.out_features), 0
        for pack in packs:
            rows = pack.starts
            embedded = self.input_layernorm(self._teacher.embedding[pack.next_token[rows]].float())
            values = embedded @ self.v_proj.weight[:, : embedded.shape[1]].T
            inputs = torch.cat([pack.aux_states[rows] * self.tap_scales, values], dim=1)
            wanted = rms_norm(pack.last_layer[rows + 1], embedded.shape[1:]) * STATE_SIZE
            gram.addmm_(inputs.T, inputs)
            cross.addmm_(inputs.T, wanted)
            count += len(rows)
        gram.diagonal().add_(RIDGE * count + len(gram))
        from_aux, from_token = torch.linalg.solve(gram, cross).T.split(widths, dim=1)
        self.fc.weight.copy_(from_aux)
        self.o_proj.weight.copy_(from_token)

    def prepare(self, context: int, device: torch.device) -> "Student":
        self._rope.tabulate(context, device)
        return self.to(device)

    def unroll(self, pack: Pack, steps: int, every_chain: bool = False) -> Iterator[Prediction]:
        """Step s of the chain from row i sees rows up to i, and its own earlier steps.

        A chain goes on only while its drafts are right, since no later one counts otherwise.
        That makes three steps cost about one and a half.
        """
        state = self.fc(pack.aux_states * self.tap_scales)
        queries, keys, values = self._project(state, pack.next_token, pack.positions)
        starts, everything = pack.starts, torch.arange(len(state), device=state.device)
        state, queries = state[starts], queries[:, starts]
        behind = starts[:, None] - everything
        visible = (behind >= 0) & (behind <= pack.positions[starts, None])
        for step in range(1, steps + 1):
            mixed = scaled_dot_product_attention(queries[None], keys[None], values[None], visible)
            state = self._mlp(state + self.o_proj(mixed[0].transpose(0, 1).flatten(1)))
            features = self.norm(state)
            logits = features @ self._teacher.head.T
            yield Prediction(starts + step, features, logits)
            rows = starts + step
            right = self._teacher.target_ids[logits.argmax(-1)] == pack.next_token[rows]
            alive = (right | every_chain) & (pack.rows_left[rows] > 0)
            if step == steps or not alive.any():
                return
            starts, state, rows = starts[alive], state[alive], rows[alive]
            queries, *own = self._project(state, pack.next_token[rows], pack.positions[rows])
            keys, values = (torch.cat(pair, dim=1) for pair in zip((keys, values), own))
            itself = torch.eye(len(starts), dtype=torch.bool, device=state.device)
            visible = torch.cat([visible[alive], itself], dim=1)

    def _project(self, state: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, as [head, row, dimension]."""
        embedded = self.input_layernorm(self._teacher.embedding[tokens].float())
        both = torch.cat([embedded, self.hidden_norm(state)], dim=1)
        queries, keys, values = (
            projection(both).unflatten(1, (-1, self._head_size)).transpose(0, 1)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = self._rope.table[positions].chunk(2, dim=1)

        def rotate(heads: Tensor) -> Tensor:
            x, y = heads.chunk(2, dim=-1)
            return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)

        return rotate(queries), rotate(keys), values

    def _mlp(self, x: Tensor) -> Tensor:
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(silu(self.gate_proj(normed)) * self.up_proj(normed))
