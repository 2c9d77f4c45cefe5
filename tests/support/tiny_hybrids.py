"""Tiny hybrids made into what is published, with draft layers; and those layers' oracles."""

import json
import tempfile

import torch
from torch.nn.functional import rms_norm
from transformers.modeling_layers import MtpModel

from support import tiny_models
from support.helpers import edit_json
from support.tiny_deepseek import read, write
from support.tiny_heads import draw

QWEN_MTP_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
}


def make(family, folder, **overrides):
    """With a draft layer."""
    target = tiny_models.build(family, **overrides)
    target.save_pretrained(folder)
    if family.startswith("qwen"):
        own, settings = _qwen_draft_layer(target), {"mtp_num_hidden_layers": 1}
    else:
        own, settings = _draft_layer(family, target, overrides), {"num_nextn_predict_layers": 1}
    write(folder, read(folder) | own)
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    edit_json(folder / "config.json", **{"text_config": text | settings} if text else settings)
    return folder


def as_released(folder):
    """A Qwen in its multimodal wrapper, with a scrap of a tower, and its experts in stacks."""
    text = json.loads((folder / "config.json").read_text())
    stacks = {k: v for k, v in tiny_models.load(folder).state_dict().items() if ".experts." in k}
    tensors = {k: v for k, v in read(folder).items() if ".experts." not in k or k[:4] == "mtp."}
    tensors = {
        name.replace("language_model.", "").replace("model.", "model.language_model."): tensor
        for name, tensor in (tensors | stacks).items()
    }
    write(folder, tensors | {"model.visual.merger.norm.weight": torch.ones(3)})
    wrapper = {
        "architectures": [
            text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        ],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
    }
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    return folder


@torch.no_grad()
def draft_logits(family, folder, tokens, drafts):
    """After `tokens`, and after each of the drafts but the last."""
    target, seen = tiny_models.load(folder), []
    decoder = target.get_decoder()
    # A state is taken after the final norm; Qwen's streams are taken before they are blended.
    has_streams = hasattr(decoder, "hyper_connection_mixer")
    if has_streams:
        decoder.layers[-1].register_forward_hook(lambda *call: seen.append(call[2]))
    states = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    states, rows = seen.pop() if has_streams else states, []
    run = _qwen_oracle(target, seen) if family.startswith("qwen") else _oracle(family, target)
    for step in range(len(drafts)):
        outputs = run(states, torch.tensor([tokens[1:] + drafts[:step]]))
        rows.append(target.lm_head(outputs)[0, -1])
        states = torch.cat([states, (seen.pop() if has_streams else outputs)[:, -1:]], dim=1)
    return torch.stack(rows)


def _with_mtp_settings(target):
    target.config.num_mtp_layers, target.config.mtp_layer_types = 1, target.config.layer_types[-1:]
    return target


def _qwen_draft_layer(target):
    [layer], tensors = MtpModel(_with_mtp_settings(target), 1).layers, {}
    for name, tensor in tiny_models.fill(layer, seed=1).state_dict().items():
        first, rest = name.split(".", 1)
        name = f"mtp.{QWEN_MTP_NAMES.get(first, first)}.{rest}"
        stem, leaf = name.rsplit(".", 1)
        if not stem.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for index, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts))):
                tensors[f"{stem}.{index}.{part}.weight"] = rows.clone()
    return tensors


def _qwen_oracle(target, seen):
    head = MtpModel.from_pretrained(_with_mtp_settings(target)).eval()
    head.layers[0].mtp_block.register_forward_hook(lambda *call: seen.append(call[2]))

    def run(states, ids):
        return head.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, input_ids=ids)

    return run


# transformers has no draft layer for the other two, but it has the blocks that those are made of.


def _blocks(family, overrides):
    only = {"hybrid_override_pattern": "*E", "num_hidden_layers": 2}
    if family == "glm5_next":
        only = {
            "num_hidden_layers": 1,
            "layer_types": ["indexed_attention"],
            "mlp_layer_types": ["sparse"],
        }
    return tiny_models.build(family, seed=1, **overrides | only)


def _around(width):
    shapes = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
    return {name: draw(name, shape) for name, shape in shapes.items()}


def _draft_layer(family, target, overrides):
    with tempfile.TemporaryDirectory() as temporary:
        _blocks(family, overrides).save_pretrained(temporary)
        saved = read(temporary)
    config = target.config.get_text_config()
    tensors = {
        "layers." + k.partition(".layers.")[2]: v for k, v in saved.items() if ".layers." in k
    }
    tensors |= {f"layers.0.{name}.weight": x for name, x in _around(config.hidden_size).items()}
    if family == "nemotron_h":
        tensors["layers.1.final_layernorm.weight"] = saved["backbone.norm_f.weight"]
        return {f"mtp.{name}": each for name, each in tensors.items()}
    tensors["layers.0.shared_head.norm.weight"] = saved["model.language_model.norm.weight"]
    prefix = f"model.language_model.layers.{config.num_hidden_layers}."
    return {k.replace("layers.0.", prefix): v for k, v in tensors.items() if ".hc_" not in k}


def _oracle(family, target):
    blocks, config = _blocks(family, {}).get_decoder(), target.config.get_text_config()
    width, around = config.hidden_size, _around(config.hidden_size)
    epsilon = getattr(config, "layer_norm_epsilon", config.rms_norm_eps)
    if family == "glm5_next":  # equal streams that stay so are a plain residual
        for connection in (blocks.layers[0].attn_hc, blocks.layers[0].ffn_hc):
            connection.forward = lambda x: (torch.ones(4), torch.eye(4), x[:, :, 0])

    def run(states, ids):
        token = rms_norm(target.get_input_embeddings()(ids), (width,), around["enorm"], epsilon)
        both = torch.cat([token, rms_norm(states, (width,), around["hnorm"], epsilon)], dim=-1)
        return blocks(inputs_embeds=both @ around["eh_proj"].T, use_cache=False).last_hidden_state

    return run
