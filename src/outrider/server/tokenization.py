"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from outrider.engine.chat.turn import Turn
from outrider.server.chat_input import conversation
from outrider.server.model import ServedModel
from outrider.server.protocol import ChatBody, DetokenizeBody, Json, TokenizeBody, parse
from outrider.server.settings import MAX_TOKENIZED


def tokenize(model: ServedModel, fields: Json) -> Json:
    body, tokenizer = parse(fields, TokenizeBody), model.tokenizer
    model.name_for(body)
    if (body.prompt is None) == ("messages" not in fields):
        raise ValueError("prompt: give either prompt or messages")
    if body.prompt is None:
        tokens = chat_tokens(model, parse(fields, ChatBody))
    else:
        tokens = tokenizer.encode(_bounded(model, "prompt", body.prompt), body.add_special_tokens)
    names = tokenizer.library.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": model.context,
        "tokens": tokens,
        "token_strs": names,
    }


def chat_tokens(model: ServedModel, body: ChatBody) -> list[int]:
    text = Turn(model.engine, conversation(body)).text
    return model.tokenizer.encode_rendered(_bounded(model, "messages", text)).token_ids


def _bounded(model: ServedModel, field: str, text: str) -> str:
    if model.tokenizer.start_of_last(most := max(model.context, MAX_TOKENIZED), text):
        raise ValueError(f"{field}: it is over the limit of {most} tokens; send it in parts")
    return text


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
        "chat_template": model.engine.dialect().template,
        **{role: library.special_tokens_map.get(role) for role in roles},
    }
