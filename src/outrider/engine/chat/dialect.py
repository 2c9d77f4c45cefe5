"""How a model converses: its template, and its way of thinking and calling tools."""

import logging
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from outrider.config.chat import TOOL_ALIASES, ChatSettings
from outrider.engine.chat import history
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.encodings import encoding_for
from outrider.engine.chat.formats import THINKING, TOOL_FORMATS
from outrider.engine.chat.formats.base import BLANK, Call, ToolFormat
from outrider.engine.chat.history import Habits
from outrider.engine.chat.parser import Expectation
from outrider.engine.chat.trials import Found, Trials
from outrider.engine.chat.values import Json, to_json, whole_characters
from outrider.engine.tokenizer import Encoded, Tokenizer
from outrider.loading.chat_template import REASONING_KEYS

logger = logging.getLogger("outrider")

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# Each way in which templates are told whether to think, with its values for no and yes
SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
}
EFFORT_NAMES = ("reasoning_effort", "reasoning_strength")
UNSAID = {"description": "", "parameters": {"type": "object", "properties": {}}}
ASIDE = secrets.token_hex(16)  # marks a call, before which a template has to be made to show text


class Dialect:
    def __init__(
        self, tokenizer: Tokenizer, model_type: str = "", settings: ChatSettings | None = None
    ) -> None:
        self._settings = settings = settings or ChatSettings()
        self.tokenizer = tokenizer
        own = tokenizer.library.chat_template
        self.template = settings.template or own
        templates = own if isinstance(own, dict) else {}
        source = templates.get(settings.template) or self.template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        self._encoding = (
            None if "{" in source else encoding_for(source or None, model_type, tokenizer)
        )
        self._source = self._encoding.source if self._encoding else source
        self.can_chat = bool(self._encoding or settings.template or "{" in source)
        self._trials = Trials(self._write, self._source)
        self.reasoning_name: str | None = None
        chosen, self.thinking = settings.reasoning_format, None
        if chosen and chosen != "none":
            self.reasoning_name, self.thinking = (
                chosen,
                THINKING.get(chosen, THINKING["deepseek_r1"]),
            )
        elif not chosen and (found := self._trials.thinking()):
            self.reasoning_name, self.thinking = found

    def encode(self, messages: Any, **variables: Any) -> Encoded:
        """The prompt for a Python caller's messages."""
        return self.tokenizer.encode_rendered(
            self.render(Conversation.of(messages, variables=variables))
        )

    @cached_property
    def _habits(self) -> Habits:
        return self._trials.habits()

    @cached_property
    def known_format(self) -> Found | None:
        asked = self._settings.tool_format
        return self._trials.tool_format(self._habits, asked and TOOL_ALIASES.get(asked, asked))

    @cached_property
    def tool_format(self) -> Found:
        """Warns, once, if it is only a guess."""
        if self.known_format is None:
            logger.warning(
                "The chat template's way of calling tools is not known, so %s; "
                "--tool-call-parser names another",
                "replies are read as 'hermes'"
                if self._habits.tools
                else "the model is told to use 'hermes'",
            )
        return self.known_format or Found("hermes", TOOL_FORMATS["hermes"][0])

    @property
    def end_ids(self) -> set[int]:
        """Tokens that end a turn with calls, which GGUF files and fine-tunes' configs may lack."""
        added = self.tokenizer.added_tokens
        may_have = any(
            end in added for forms in TOOL_FORMATS.values() for x in forms for end in x.ends
        )
        ends = self.known_format.form.ends if may_have and self.known_format else ()
        return {added[each] for each in ends if each in added}

    def render(self, chat: Conversation) -> str:
        """The prompt, as text for `Tokenizer.encode_rendered`."""
        first_error = None
        for variables in self._variables(chat):
            for habits in self._attempts():
                try:
                    prompt = self._render(chat, habits, variables)
                except ValueError as error:
                    first_error = first_error or error
                else:
                    return self._without_thought(prompt, chat) if _declines(chat) else prompt
        raise first_error or ValueError("messages: the chat template refuses them")

    def expectation(self, chat: Conversation, prompt: str) -> Expectation:
        return Expectation(
            self.thinking,
            self._thought_state(prompt, chat),
            self.tool_format.form if chat.tools else None,
            {each["name"]: each.get("parameters") or {} for each in chat.functions},
            chat.parallel_calls,
            answer_is_json=chat.answer_form is not None,
        )

    def _attempts(self) -> Iterator[Habits]:
        """Its own ways first, and then ever plainer ones, for what the trials did not foresee."""
        yield (own := self._habits)
        yield (
            merged := replace(
                own, later_system=False, same_role_twice=False, user_after_result=False
            )
        )
        yield replace(merged, tools=False)
        yield (plain := replace(merged, arguments=None, results=False))
        yield replace(plain, tools=False, system=False)

    def _variables(self, chat: Conversation) -> Iterator[Json]:
        """Templates refuse efforts that their model does not have, so the nearest come next."""
        given, thinks = (
            self._settings.variables,
            False if _declines(chat) else chat.thinks or (chat.effort and True),
        )
        if thinks is not None:
            given = given | {
                name: x[bool(thinks)] for name, x in SWITCHES.items() if self._reads(name)
            }
        effort = "none" if _declines(chat) else chat.effort
        efforts = [effort]
        if effort == "none" and self.thinking and self.thinking.recurs:
            efforts = ["low"]  # these templates write the word into the prompt
        elif effort in (*EFFORTS, "none") and any(map(self._reads, EFFORT_NAMES)):
            place = EFFORTS.index(effort) if effort != "none" else -1
            efforts += sorted(
                {*EFFORTS} - {effort}, key=lambda x: abs(EFFORTS.index(x) - place - 0.1)
            )
        for each in efforts:
            variables = given | (dict.fromkeys(EFFORT_NAMES, each) if each else {}) | chat.variables
            yield {"add_generation_prompt": not variables.get("continue_final_message")} | variables

    def _reads(self, variable: str) -> bool:
        return bool(re.search(rf"(?<![\w.'\"]){variable}\b", self._source))

    def _render(self, chat: Conversation, habits: Habits, variables: Json) -> str:
        has_calls = chat.tools or any(
            x.get("tool_calls") or x["role"] == "tool" for x in chat.messages
        )
        form = self.tool_format.form if has_calls else TOOL_FORMATS["hermes"][0]
        messages = history.with_whole_calls([*map(self._prepared, chat.messages)], form)
        tools = [*map(_for_template, chat.tools)]
        if habits is not self._habits:  # it may have failed for the lack of these
            tools = [
                _for_template(each | {"function": UNSAID | each["function"]})
                if "function" in each
                else each
                for each in tools
            ]
        if tools and not habits.tools:
            listing = "\n".join(to_json(each.get("function", each)) for each in tools)
            example = form.write([Call("function_name", {"argument": "value"}, "call00001")])
            text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
            messages = history.with_instruction(messages, text)
        messages = history.fitted(messages, habits, form)
        if habits is not self._habits:
            messages = history.opened_by_user(messages)
        asides: list[str] = []
        if not habits.text_before_calls:
            messages = [_set_aside(each, asides) for each in messages]
        prompt = self._write(
            messages, variables | {"tools": tools if tools and habits.tools else None}
        )
        return whole_characters(_with_asides(prompt, asides, form) if asides else prompt)

    def _prepared(self, message: Json) -> Json:
        if message["role"] != "assistant":  # the model's own markers have to come back as such
            role = "system" if message["role"] == "developer" else message["role"]
            return message | {"role": role, "content": self.tokenizer.as_text(message["content"])}
        thought = next(filter(None, map(message.get, REASONING_KEYS)), None)
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if thought and self.thinking and self.thinking.is_inline:
            return rest | {
                "content": f"{self.thinking.start}{thought}{self.thinking.end}{message['content']}"
            }
        return rest | dict.fromkeys(("reasoning", "reasoning_content") if thought else (), thought)

    def _write(self, messages: list[Json], variables: Json) -> str:
        if self._encoding:
            return self._encoding(messages, variables)
        return self.tokenizer.apply_template(
            messages, chat_template=self._settings.template, **variables
        )

    def _thought_state(
        self, prompt: str, chat: Conversation
    ) -> Literal["may begin", "is open", "is over"]:
        """By the last marker, if that is in the turn which the model is to continue."""
        if not (thinking := self.thinking):
            return "is over"
        at, marker = max(
            (prompt.rfind(each), each) for each in (thinking.start.strip(), thinking.end)
        )
        rest = prompt[at + len(marker) :]
        if at < 0 or self.tokenizer.added_tokens_in(
            rest.removeprefix(thinking.after * (not thinking.recurs))
        ):
            is_closed = thinking.after_answer and prompt.endswith(thinking.after)
            return "is over" if is_closed else "may begin"
        quoted = (
            text[text.rfind(marker) :].strip()
            for x in chat.messages
            if x["role"] != "assistant" and marker in (text := x["content"])
        )
        if rest.strip() and any(prompt.startswith(each, at) for each in quoted):
            return "may begin"
        return "is over" if marker == thinking.end else "is open"

    def _without_thought(self, prompt: str, chat: Conversation) -> str:
        """Where the template has no switch, the prompt ends the thought before it has begun."""
        thinking, state = self.thinking, self._thought_state(prompt, chat)
        opens_turn = not chat.variables.get("continue_final_message") and chat.variables.get(
            "add_generation_prompt", True
        )
        if not thinking or not opens_turn or state == "is over":
            return prompt
        if state == "may begin" and (thinking.is_inline or any(map(self._reads, SWITCHES))):
            return prompt
        return prompt + thinking.start * (state == "may begin") + thinking.end + thinking.after


def _declines(chat: Conversation) -> bool:
    return chat.thinks is False or chat.effort == "none"


def _for_template(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    own = {k: v for k, v in tool["function"].items() if v is not None and k != "strict"}
    first = {key: own[key] for key in ("name", "description", "parameters") if key in own}
    return {"type": "function", "function": first | own}


def _set_aside(message: Json, asides: list[str]) -> Json:
    if not (message.get("tool_calls") and message["content"]):
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{ASIDE}{len(asides)}_{first['function']['name']}"}
    asides.append(message["content"])
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _with_asides(prompt: str, asides: list[str], form: ToolFormat) -> str:
    """Puts each text where the model wrote it, before its calls."""
    pieces, seen = re.split(rf"{ASIDE}(\d+)_", prompt), set[str]()
    leads = [form.lead.strip() or '{"', *(BLANK.split(each)[0] for each in form.other_heads)]
    for index in range(1, len(pieces), 2):
        number, before = pieces[index], pieces[index - 1]
        if number not in seen:  # a result may repeat the name
            window = max(0, len(before) - 2 * len(form.lead) - 32)
            starts = [at for each in leads if (at := before.rfind(each, window)) >= 0]
            at = min(starts, default=len(before))
            pieces[index - 1] = (
                before[:at] + form.aside.replace("TEXT", asides[int(number)]) + before[at:]
            )
        seen.add(number)
        pieces[index] = ""
    return "".join(pieces)
