"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from outrider.server.model import ServedModel
from outrider.server.protocol import ChatBody, DetokenizeBody, Json, TokenizeBody, parse


def tokenize(model: ServedModel, fields: Json) -> Json:
    body, tokenizer = parse(fields, TokenizeBody), model.tokenizer
    model.name_for(body)
    if (body.prompt is None) == ("messages" not in fields):
        raise ValueError("prompt: give either prompt or messages")
    if body.prompt is None:
        tokens = tokenizer.encode_rendered(model.dialect.render(parse(fields, ChatBody))).token_ids
    else:
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
    names = tokenizer.library.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": model.context,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(model: ServedModel, fields: Json) -> Json:
    body, tokenizer = parse(fields, DetokenizeBody), model.tokenizer
    model.name_for(body)
    if (highest := max(body.tokens, default=0)) >= (size := len(tokenizer.library)):
        raise ValueError(f"tokens: token id {highest} is outside the vocabulary of {size}")
    return {"prompt": tokenizer.decoder(skip_special_tokens=False)(body.tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    library = model.tokenizer.library
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    return {
        "tokenizer_class": type(library).__name__,
        "chat_template": model.dialect.template,
        **{role: library.special_tokens_map.get(role) for role in roles},
    }
