"""Tiny block heads, built and run by the libraries that publish them."""

import json
import re
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from support import tiny_deepseek, tiny_gguf, tiny_models
from support.helpers import edit_json
from support.tiny_heads import LAYER, VOCAB, WIDTH, draw

BLOCK, MASK, TAPS, RANK = 5, 7, [1, 3, 4], 16
QWEN = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "max_position_embeddings": 512}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "use_sliding_window": True,
}
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 6}
GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
CONVERTED = {
    "^layers": "blk",
    "^hidden_norm": "enc.output_norm",
    r"markov_head\.": "",
    r"confidence_head\.proj": "conf_proj",
    r"candidate_selector\.([a-z]+)_.*": r"selector_\1.weight",
    "attention_conv": "attn_conv",
    "mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
}


def fill(model, but=()):
    tensors = {
        name: draw(name, each.shape)
        for name, each in model.named_parameters()
        if not name.startswith(("verifier_", *but))
    }
    model.load_state_dict(tensors, strict=False)
    return tensors


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def taps(target, tokens):
    hidden = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([hidden[each] for each in TAPS], dim=-1)


class ZLab:
    """DFlash or DFlash2, by their authors' code."""

    def __init__(self, layer=None, **settings):
        library = pytest.importorskip("dflash.model")
        self.is_second = "selector_rank" in settings
        kind = library.DFlash2DraftModel if self.is_second else library.DFlashDraftModel
        own = {
            "block_size": BLOCK,
            "mask_token_id": MASK,
            "target_layer_ids": [n - 1 for n in TAPS],
        }
        self.config = (
            QWEN | (layer or {}) | {"num_target_layers": 6, "dflash_config": own | settings}
        )
        self.config["architectures"] = [kind.__name__]
        self.model = kind(Qwen3Config(**self.config)).eval()
        self.tensors = {
            re.sub(r"codebook\.weight", "codebook", k): v for k, v in fill(self.model).items()
        }

    def save(self, folder):
        return save(folder, self.config, self.tensors)

    @torch.no_grad()
    def logits(self, target, tokens, drafts):
        """Behind each of `drafts`, which follow `tokens`."""
        block = torch.tensor([[tokens[-1]] + [MASK] * (BLOCK - 1)])
        scale = self.config["dflash_config"].get("input_embedding_scale", 1)
        states = self.model(
            position_ids=torch.arange(len(tokens) - 1 + BLOCK)[None],
            noise_embedding=target.model.embed_tokens(block) * scale,
            target_hidden=taps(target, tokens[:-1]),
        )[:, 1:]
        if not self.is_second:
            return self.model.compute_logits(states, target.lm_head)[0]
        path, _, _ = self.model.propose(states, block[:, 0], target.lm_head, 0)
        assert path[0].tolist() == drafts
        unary, best = self.model.compute_logits(states, target.lm_head)[0].topk(6)
        selector = self.model.candidate_selector
        before = selector.predecessor_codebook(torch.tensor([tokens[-1], *drafts[:-1]]))
        context = before * selector.hidden_projection(states[0])
        scores = unary + (selector.successor_codebook(best) * context[:, None]).sum(-1)
        return torch.full((len(best), VOCAB), -torch.inf).scatter(1, best, scores)


class Speculators:
    def __init__(self, kind, layer=None, **settings):
        # Its data loader needs packages that nothing here uses.
        sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
        library = pytest.importorskip(f"speculators.models.{kind}")
        name = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind]
        self.config = {
            "speculators_model_type": kind,
            "transformer_layer_config": QWEN | (layer or {}),
            "aux_hidden_state_layer_ids": TAPS,
            "block_size": BLOCK,
            "mask_token_id": MASK,
            "draft_vocab_size": VOCAB,
            "speculators_config": {
                "algorithm": kind,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy"}],
                "verifier": {"name_or_path": None, "architectures": []},
            },
        } | settings
        config = getattr(library, f"{name}SpeculatorConfig").from_dict(self.config)
        config.transformer_layer_config._attn_implementation = "eager"
        self.model = getattr(library, f"{name}DraftModel")(config).float()
        self.ids = torch.arange(VOCAB)[:: VOCAB // config.draft_vocab_size]
        self.is_reduced = len(self.ids) < VOCAB
        self.tensors = fill(self.model, ["embed_tokens"] + ["lm_head"] * (not self.is_reduced))
        if self.is_reduced:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))

    def save(self, folder):
        return save(folder, self.config, self.tensors)

    def save_flat(self, folder):
        """As DeepSpec writes it."""
        own = {
            "block_size": BLOCK,
            "mask_token_id": MASK,
            "target_layer_ids": [n - 1 for n in TAPS],
        }
        own |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": self.config["markov_rank"]}
        return save(folder, QWEN | own, self.tensors)

    @torch.no_grad()
    def logits(self, target, tokens, drafts):
        model, text = self.model, tokens + drafts + [0] * BLOCK
        model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        if not self.is_reduced:
            model.lm_head.weight.copy_(target.lm_head.weight)
        anchors = (torch.arange(len(text)) == len(tokens) - 1)[None]
        with torch.compiler.set_stance("force_eager"):
            states, logits, *_ = model._backbone_forward(
                taps(target, text),
                torch.tensor([text]),
                anchors,
                torch.zeros(1, len(text), WIDTH),
                torch.zeros(1, len(text), dtype=torch.long),
                max_anchors=1,
            )
        states, logits = states[0, -len(drafts) :], logits[0, -len(drafts) :]
        previous = torch.tensor([tokens[-1], *drafts[:-1]])
        if markov := getattr(model, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=states)
            features = torch.cat([states, markov.prev_embeddings(previous)], dim=1)
            self.confidences = model.confidence_head(features).sigmoid().tolist()
        if selector := getattr(model, "candidate_selector", None):
            best, scores = selector.select(logits, states, previous)
            return torch.full_like(logits, -torch.inf).scatter(1, best, scores)
        return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, self.ids, logits)


def write_gguf(path, architecture, layer, settings, tensors):
    out = gguf.GGUFWriter(path, architecture)
    for key, value in ({key: layer[x] for key, x in GGUF_KEYS.items()} | settings).items():
        out.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    out.add_mask_token_id(MASK)
    for name, tensor in tensors.items():
        out.add_tensor(name, tensor.contiguous().numpy())
    return tiny_gguf.finish(out)


def gguf_name(name):
    """Qwen3's, or else what llama.cpp's converter calls a head's own tensors."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    if known := names.get_name(f"model.{name}".replace("model.lm_", "lm_"), [".weight"]):
        return known
    for old, new in CONVERTED.items():
        name = re.sub(old, new, name)
    return name


def dflash_gguf(path, head, **settings):
    tensors = {gguf_name(k): head.ids if k == "d2t" else v for k, v in head.tensors.items()}
    settings = {"target_layers": TAPS, "block_size": BLOCK} | settings
    return write_gguf(path, "dflash", QWEN, settings, tensors)


class OwnDSpark:
    """DeepSeek-V4's, with three layers. transformers runs them, under our mask."""

    def __init__(self, folder):
        only = {"compress_ratios": [0] * 3, "num_hash_layers": 0, "num_hidden_layers": 3}
        self.inner = tiny_models.build("deepseek_v4", seed=1, **only)
        self.inner.save_pretrained(saved := folder / "inner")
        tensors = {tiny_deepseek.released_name(k): v for k, v in tiny_deepseek.read(saved).items()}
        del tensors["embed.weight"], tensors["head.weight"]
        tensors = {
            re.sub(r"^layers\.|^", lambda x: "mtp." if x[0] else "mtp.2.", k, count=1): v
            for k, v in tensors.items()
        }
        shapes = {
            "0.main_proj": (WIDTH, 3 * WIDTH),
            "0.main_norm": (WIDTH,),
            "2.markov_head.markov_w1": (VOCAB, RANK),
            "2.markov_head.markov_w2": (VOCAB, RANK),
            "2.confidence_head.proj": (1, WIDTH + RANK),
        }
        self.own = {name.rpartition(".")[2]: draw(name, shape) for name, shape in shapes.items()}
        tensors |= {f"mtp.{name}.weight": draw(name, shape) for name, shape in shapes.items()}
        tiny_deepseek.write(folder, tiny_deepseek.read(folder) | tensors)
        keys = {
            "block_size": BLOCK,
            "markov_rank": RANK,
            "noise_token_id": MASK,
            "target_layer_ids": [2, 4, 5],
        }
        edit_json(folder / "config.json", **{f"dspark_{key}": x for key, x in keys.items()})

    @torch.no_grad()
    def logits(self, target, tokens, drafts):
        means, own, model, known = [], self.own, self.inner.model, len(tokens) - 1
        hooks = [
            target.model.layers[n].register_forward_hook(
                lambda *call: means.append(call[2][0].mean(1))
            )
            for n in (2, 4, 5)
        ]
        target(torch.tensor([tokens[:-1]]))
        fused = torch.cat(means, dim=1) @ own["main_proj"].T
        context = torch.rms_norm(fused, [WIDTH], own["main_norm"], model.config.rms_norm_eps)
        seen = torch.arange(known + BLOCK) >= known - model.config.sliding_window
        mask = torch.where(seen, 0.0, -torch.inf).expand(1, 1, known + BLOCK, -1)

        def with_context(module, args, keywords):
            (args[0] if args else keywords["hidden_states"])[0, :known] = context
            return args, keywords | {"attention_mask": {"sliding_attention": mask}}

        collapsed = []
        hooks += [
            x.self_attn.register_forward_pre_hook(with_context, with_kwargs=True)
            for x in model.layers
        ]
        hooks += [
            model.norm.register_forward_pre_hook(
                lambda _, args: collapsed.append(args[0][0, known:])
            )
        ]
        embedded = target.model.embed_tokens(torch.tensor([tokens + [MASK] * (BLOCK - 1)]))
        states = model(inputs_embeds=embedded, use_cache=False).last_hidden_state[0, known:]
        for hook in hooks:
            hook.remove()
        before = own["markov_w1"][[tokens[-1], *drafts[:-1]]]
        self.confidences = (
            (torch.cat([collapsed[0], before], dim=1) @ own["proj"][0]).sigmoid().tolist()
        )
        return target.lm_head(states) + before @ own["markov_w2"].T
