"""Tiny EAGLE-3 heads in each published layout, and their maths written out with no cache."""

import json
import sys
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

WIDTH, VOCAB, HEADS, KV_HEADS, SIZE, INNER, THETA = 64, 512, 4, 2, 16, 96, 500.0
LAYER = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "head_dim": SIZE,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
    "max_position_embeddings": 64,  # published heads understate it too
}
SHAPES = {
    "fc": (WIDTH, 3 * WIDTH),
    "layers.0.input_layernorm": (WIDTH,),
    "layers.0.hidden_norm": (WIDTH,),
    "layers.0.self_attn.q_proj": (HEADS * SIZE, 2 * WIDTH),
    "layers.0.self_attn.k_proj": (KV_HEADS * SIZE, 2 * WIDTH),
    "layers.0.self_attn.v_proj": (KV_HEADS * SIZE, 2 * WIDTH),
    "layers.0.self_attn.o_proj": (WIDTH, HEADS * SIZE),
    "layers.0.post_attention_layernorm": (WIDTH,),
    "layers.0.mlp.gate_proj": (INNER, WIDTH),
    "layers.0.mlp.up_proj": (INNER, WIDTH),
    "layers.0.mlp.down_proj": (WIDTH, INNER),
    "norm": (WIDTH,),
}


def draw(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return torch.rand(shape, generator=generator) + 0.5
    return torch.randn(shape, generator=generator) * 1.5 / shape[-1] ** 0.5


@dataclass
class Head:
    aux_layers: list = field(default_factory=lambda: [1, 3, 5])
    kept_ids: list | None = field(default_factory=lambda: list(range(1, VOCAB, 2)))
    own: tuple = ("lm_head",)
    switches: dict = field(default_factory=dict)

    def __post_init__(self):
        self.ids = torch.tensor(self.kept_ids or range(VOCAB))
        optional = {"lm_head": (len(self.ids), WIDTH), "embed_tokens": (VOCAB, WIDTH)}
        shapes = SHAPES | {name: optional[name] for name in self.own}
        if self.switches.get("norm_before_fc"):
            shapes["input_norm"] = (3 * WIDTH,)
        if self.switches.get("fc_norm"):
            shapes |= {f"fc_norm.{index}": (WIDTH,) for index in range(3)}
        self.weights = {name: draw(name, shape) for name, shape in shapes.items()}

    def save(self, folder, layout="speculators"):
        tensors = {f"{name}.weight": weight for name, weight in self.weights.items()}
        if self.kept_ids:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.ids)
        top = {"draft_vocab_size": len(self.ids), "norm_before_residual": False} | self.switches
        key = "eagle_aux_hidden_state_layer_ids"
        config = (
            top
            | {
                "speculators": {
                    "speculators_model_type": "eagle3",
                    "transformer_layer_config": LAYER,
                    key: self.aux_layers,
                },
                "eagle": LAYER | {"architectures": ["LlamaForCausalLM"]},
                "specforge": LAYER
                | {"eagle_config": {key: [each - 1 for each in self.aux_layers]}},
                "nvidia": LAYER
                | {"eagle_config": {key: self.aux_layers, "use_last_layernorm": True}},
            }[layout]
        )
        if layout in ("eagle", "specforge"):
            tensors = {name.replace("layers.0", "midlayer"): each for name, each in tensors.items()}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if layout == "eagle":
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return folder

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.weights[name], LAYER["rms_norm_eps"])

    @torch.no_grad()
    def chain(self, target, tokens, steps):
        """The logits of each greedy draft after `tokens`."""
        hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        aux = [hidden[each][0] for each in self.aux_layers]
        if self.switches.get("fc_norm"):
            aux = [self.norm(f"fc_norm.{index}", each) for index, each in enumerate(aux)]
        joined = torch.cat(aux, dim=1)
        if self.switches.get("norm_before_fc"):
            joined = self.norm("input_norm", joined)
        states, following, logits = linear(joined, self.weights["fc"]), tokens[1:], []
        embedding = self.weights.get("embed_tokens", target.model.embed_tokens.weight)
        for _ in range(steps):
            output = self.layer(states, embedding[following])[-1:]
            normed = self.norm("norm", output)
            logits.append(linear(normed[0], self.weights.get("lm_head", target.lm_head.weight)))
            following = [*following, int(self.ids[logits[-1].argmax()])]
            states = torch.cat([states, normed if self.switches.get("norm_output") else output])
        return torch.stack(logits)

    def project(self, name, x):
        return linear(x, self.weights[f"layers.0.{name}_proj"])

    def layer(self, states, embedded):
        normed = self.norm("layers.0.hidden_norm", states)
        both = torch.cat([self.norm("layers.0.input_layernorm", embedded), normed], dim=1)
        y = (normed if self.switches.get("norm_before_residual") else states) + self.attend(both)
        inner = self.norm("layers.0.post_attention_layernorm", y)
        return y + self.project(
            "mlp.down", silu(self.project("mlp.gate", inner)) * self.project("mlp.up", inner)
        )

    def attend(self, both):
        q, k, v = (
            self.project(f"self_attn.{x}", both).unflatten(1, (-1, SIZE)).transpose(0, 1)
            for x in "qkv"
        )
        angles = torch.arange(len(both))[:, None] * THETA ** (-torch.arange(0, SIZE, 2) / SIZE)
        turned = [torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles) for x in (q, k)]
        q, k = (torch.cat([x.real, x.imag], dim=-1) for x in turned)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.project("self_attn.o", mixed.transpose(0, 1).flatten(1))


def load_with_speculators(folder, target):
    """The head as the `speculators` library reads it: an implementation that is not ours."""
    # Its data loader needs packages that nothing here uses.
    sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
    eagle3 = pytest.importorskip("speculators.models.eagle3")
    settings = json.loads((folder / "config.json").read_text())
    settings["speculators_config"] = settings.get("speculators_config") or {
        "algorithm": "eagle3",
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy"}],
        "verifier": {"name_or_path": None, "architectures": []},
    }
    config = eagle3.Eagle3SpeculatorConfig.from_dict(settings)
    config.transformer_layer_config._attn_implementation = "eager"
    model = eagle3.Eagle3DraftModel(config).float()
    tensors = {"embed_tokens.weight": target.model.embed_tokens.weight}
    missing, unexpected = model.load_state_dict(
        tensors | load_file(folder / "model.safetensors"), strict=False
    )
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return model


@torch.no_grad()
def speculators_chain(model, target, tokens, drafts):
    """The logits behind each of `drafts`, which follow `tokens`."""
    text, logits = torch.tensor([tokens + drafts]), []
    hidden = target(text[:, :-1], output_hidden_states=True).hidden_states
    aux = torch.cat(
        [hidden[each] for each in model.config.eagle_aux_hidden_state_layer_ids], dim=-1
    )
    with (
        model.lm_head.register_forward_hook(
            lambda *call: logits.append(call[2][0, len(tokens) - 2])
        ),
        torch.compiler.set_stance("force_eager"),
    ):
        model(aux, text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=len(drafts))
    return torch.stack(logits)
