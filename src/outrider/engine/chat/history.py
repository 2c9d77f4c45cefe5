"""Rewriting a conversation into one that a template shows in full.

Clients send what their own API allows. Templates refuse much of that, or drop it without a word.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from outrider.engine.chat.formats.base import Call, ToolFormat
from outrider.engine.chat.values import Json, to_json


@dataclass(frozen=True)
class Habits:
    """What a template shows, as trials have found."""

    system: bool = True
    later_system: bool = True  # in its place
    same_role_twice: bool = True
    tools: bool = True
    arguments: Literal["objects", "text"] | None = "objects"  # None if it drops earlier calls
    several_calls: bool = True
    text_before_calls: bool = True
    results: bool = True
    user_after_result: bool = True


def with_whole_calls(messages: list[Json], form: ToolFormat) -> list[Json]:
    """Each call gets an id and an object of arguments, and each result its call's id and name."""
    settled, count, unanswered = [], 0, list[tuple[Any, Json]]()
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"], unanswered = [], []
            for call in calls:
                function = call.get("function", call)
                own = {"name": function["name"], "arguments": _as_object(function.get("arguments"))}
                call_id = form.call_id(str(call.get("id") or f"call_{count}"), own["name"], count)
                message["tool_calls"].append({"id": call_id, "type": "function", "function": own})
                unanswered.append((call.get("id"), message["tool_calls"][-1]))
                count += 1
        elif message["role"] == "tool":
            asked = message.get("tool_call_id")
            if unanswered:
                _, call = unanswered.pop(
                    next((i for i, x in enumerate(unanswered) if x[0] == asked), 0)
                )
                message = (
                    {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
                )
            else:
                message["tool_call_id"] = form.call_id(
                    str(asked or "call"), message.get("name", ""), count
                )
        settled.append(message)
    return list(_results_in_order(settled))


def fitted(messages: list[Json], habits: Habits, form: ToolFormat) -> list[Json]:
    if not habits.later_system:
        messages = _one_system_message(messages)
    if habits.arguments is None:
        messages = [_with_calls_written(each, form) for each in messages]
    elif not habits.several_calls:
        messages = list(_one_call_a_turn(messages))
    if habits.arguments == "text":
        messages = [*map(_with_text_arguments, messages)]
    if not habits.results:
        messages = [_as_users(each) if each["role"] == "tool" else each for each in messages]
    if not habits.system and messages[0]["role"] == "system":
        messages = (
            _joined([messages[0] | {"role": "user"}, *messages[1:2]], ("user", "user"))
            + messages[2:]
        )
    if not habits.user_after_result:
        messages = _joined(messages, ("tool", "user"))
    if not habits.same_role_twice:
        messages = _joined(messages, ("user", "user"), ("assistant", "assistant"))
    return messages


def with_instruction(messages: list[Json], text: str) -> list[Json]:
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": _paragraphs(messages[0]["content"], text)}, *messages[1:]]


def opened_by_user(messages: list[Json]) -> list[Json]:
    """For templates that insist on it, where a client has cut the start of a conversation off."""
    at = int(messages[0]["role"] == "system")
    if messages[at:] and messages[at]["role"] == "user":
        return messages
    return [*messages[:at], {"role": "user", "content": "..."}, *messages[at:]]


def calls_of(message: Json) -> list[Call]:
    return [Call(**each["function"], id=each["id"]) for each in message.get("tool_calls", ())]


def _as_object(arguments: Any) -> Json:
    """A call that was cut short has no valid JSON, and templates need some."""
    if isinstance(arguments, str) and arguments.strip():
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}
    return dict(arguments) if isinstance(arguments, dict) else {}


def _results_in_order(messages: list[Json]) -> Iterator[Json]:
    """Most templates write no ids, so only its place says which call a result answers."""
    order: dict[str, int] = {}
    results: list[Json] = []
    for message in [*messages, None]:
        if message and message["role"] == "tool":
            results.append(message)
            continue
        yield from sorted(results, key=lambda each: order.get(each["tool_call_id"], len(order)))
        if message:
            order, results = {call.id: index for index, call in enumerate(calls_of(message))}, []
            yield message


def _one_system_message(messages: list[Json]) -> list[Json]:
    """A later one stays in place, as the user's, or the prefix cache would lose all before it."""
    leading = next((i for i, x in enumerate(messages) if x["role"] != "system"), len(messages))
    rest = (
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[leading:]
    )
    return [*_joined(messages[:leading], ("system", "system")), *rest]


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    waiting: dict[str, Json] = {}
    for message in [*messages, None]:
        if message and message["role"] == "tool":
            yield from filter(None, [waiting.pop(message["tool_call_id"], None)])
            yield message
            continue
        yield from waiting.values()
        if message:
            calls = message.get("tool_calls", [])
            waiting = {
                x["id"]: {"role": "assistant", "content": "", "tool_calls": [x]} for x in calls[1:]
            }
            yield message | {"tool_calls": calls[:1]} if calls else message


def _with_calls_written(message: Json, form: ToolFormat) -> Json:
    if not (calls := calls_of(message)):
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + form.write(calls)}


def _with_text_arguments(message: Json) -> Json:
    calls = [
        each
        | {"function": each["function"] | {"arguments": to_json(each["function"]["arguments"])}}
        for each in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _as_users(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _joined(messages: list[Json], *roles: tuple[str, str]) -> list[Json]:
    """Makes one message of neighbours that have such roles."""
    groups: list[list[Json]] = []
    for message in messages:
        if (
            groups
            and (groups[-1][0]["role"], message["role"]) in roles
            and "tool_calls" not in groups[-1][-1]
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        {key: value for each in group for key, value in each.items()}
        | {"role": group[0]["role"], "content": _paragraphs(*(each["content"] for each in group))}
        for group in groups
    ]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
