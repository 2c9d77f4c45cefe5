"""Tiny random checkpoints, and transformers in float32 as their oracle."""

import copy
import zlib
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 512
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {"head_dim": 32, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 37},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make(family, folder, seed=0, **overrides):
    build(family, seed, **overrides).save_pretrained(folder)
    return Path(folder)


def build(family, seed=0, **overrides):
    """Tensors depend on their names, so a model with fewer layers is a fair drafter for it."""
    config = AutoConfig.for_model(family, **copy.deepcopy(COMMON | FAMILIES[family] | overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            tensor.copy_(_draw(name, tensor.shape, config.tie_word_embeddings, generator))
    return model.eval()


def _draw(name, shape, tied, generator):
    """Scaled so that every tensor matters, and greedy decoding does not fall into a loop."""
    normal, near_one = (
        torch.randn(shape, generator=generator),
        torch.rand(shape, generator=generator) + 0.5,
    )
    if name.endswith(".bias"):
        return normal * 0.2
    if name == "model.norm.weight":  # mixed signs, or a tied head just echoes the last token
        return near_one * normal.sign()
    if len(shape) == 1:
        return near_one
    if "embed_tokens" in name:
        return normal * (0.4 if tied else 1.0)
    gains = {"lm_head": 2.0, "q_proj": 1.5, "o_proj": 0.4, "down_proj": 0.5}
    return (
        normal * next((gain for key, gain in gains.items() if key in name), 1.0) / shape[-1] ** 0.5
    )


def add_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """Byte-level, with two-letter tokens for the rest of the vocabulary. `</s>` is the last id."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "Ġetaoinshr" for b in "abcdefghijklmnopqrstuvwxyz"][: VOCAB - 258]
    vocabulary = {token: index for index, token in enumerate(alphabet + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=chat_template,
    ).save_pretrained(folder)
    return Path(folder)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def score(model, ids):
    """Logprobs from one uncached pass. Row i predicts token i + 1."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def prompt(length, seed=0):
    return torch.randint(VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
