"""A request's JSON, and the fields of other servers that this one has to honour or refuse."""

import re
from typing import Any

import msgspec

Json = dict[str, Any]

# llama.cpp's names
ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoning_budget_tokens": "thinking_token_budget",
}
# Ignoring these would change the answer, so each is refused unless it has a value that is listed.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    **dict.fromkeys(("audio", "conversation", "previous_response_id", "web_search_options"), ()),
    "background": (False,),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    # Anthropic's
    "container": (),
    "mcp_servers": ([],),
    # vLLM's
    **dict.fromkeys(("allowed_token_ids", "chat_template", "prompt_embeds", "structural_tag"), ()),
    **dict.fromkeys(("guided_whitespace_pattern", "repetition_detection"), ()),
    **dict.fromkeys(("bad_words", "logits_processors", "logprob_token_ids"), ([],)),
    "length_penalty": (1,),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    # llama.cpp's
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("grammar_triggers", "lora", "samplers"), ([],)),
    **dict.fromkeys(("t_max_predict_ms", "top_n_sigma"), (-1, 0)),
    **dict.fromkeys(("tfs_z", "typical_p", "typ_p"), (1,)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "xtc_probability": (0,),
}
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)


def read_fields(raw: bytes) -> Json:
    try:
        try:
            fields = msgspec.json.decode(raw, type=Json)
        except msgspec.DecodeError:  # JavaScript cuts strings in the middle of an emoji
            fields = msgspec.json.decode(
                _ESCAPE.sub(lambda x: rb"\ufffd" if x[1] else x[0], raw), type=Json
            )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"the request body is not a JSON object: {error}") from None
    return settled(fields)


def settled(given: Json) -> Json:
    """Under our names. A null is as good as an absent field, and 40.0 as good as 40."""
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in given.items()
        if value is not None
    }
    for theirs in sorted(ALIASES.keys() & fields.keys()):
        value = fields.pop(theirs)
        if value != -1 and fields.setdefault(ours := ALIASES[theirs], value) != value:
            raise ValueError(f"{theirs}: it disagrees with {ours}; give one")
        if value == -1 and theirs == "n_predict":
            fields.setdefault("max_tokens", -1)
    for name in sorted(fields.keys() & UNSUPPORTED.keys()):
        if fields[name] not in UNSUPPORTED[name]:
            raise ValueError(f"{name}: this server does not support it; leave it out")
    is_penalised = any(fields.get(name, idle) != idle for name, idle in PENALTIES.items())
    if is_penalised and fields.get("repeat_last_n", -1) != -1:
        raise ValueError(
            "repeat_last_n: penalties here look at the whole text; give -1, or leave it out"
        )
    return fields
