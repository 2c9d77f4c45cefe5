"""Running any number of rows, with only a few in memory."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from outrider.cli.prompts import Job
from outrider.cli.session import Session
from outrider.core.request import Request
from outrider.engine.chat.conversation import Conversation
from outrider.engine.chat.parser import new_id
from outrider.engine.chat.turn import Turn

if TYPE_CHECKING:
    from outrider.server.model import ServedModel

Json = dict[str, Any]

# Of the prefixes that no request holds. Without a bound they would fill half the free memory.
IDLE_TOKENS = 8192


@dataclass
class Work:
    job: Job
    requests: list[Request]
    result: Callable[[], Json]
    plain: Callable[[str], str] = str  # the text as the user is to see it


class Batch:
    def __init__(self, session: Session, sampling: Json, raw: bool, system: str | None) -> None:
        self._session, self._engine = session, session.engine
        self._sampling, self._raw, self._system = sampling, raw, system

    def run(self, jobs: Iterator[Job], finish: Callable[[Job, Json], None]) -> None:
        """Rows finish in any order."""
        capacity, running = self._engine.capacity, dict[Request, Work]()
        manager = self._engine.scheduler.cache_manager

        def take_more() -> list[Request]:
            taken: list[Request] = []
            while len(running) < 2 * capacity.slots and (job := next(jobs, None)):
                try:
                    work = self.prepare(job)
                except (ValueError, RecursionError) as error:
                    finish(job, failure(job, str(error)))
                    continue
                taken += work.requests
                running.update(dict.fromkeys(work.requests, work))
                manager.keep_idle_at_least(max(IDLE_TOKENS, 2 * work.requests[0].length))
            return taken

        with closing(self._session.run(take_more())) as steps:
            for grown in steps:
                for request in grown:
                    work = running.get(request)
                    if work and all(each.finish_reason for each in work.requests):
                        finish(work.job, self._result(work))
                        for each in work.requests:
                            del running[each]
                self._engine.add(take_more())

    def prepare(self, job: Job) -> Work:
        engine = self._engine
        if job.error:
            raise ValueError(job.error)
        if job.request:
            return self._prepare_request(job, job.request)
        params, turn = self._session.params(self._sampling | job.sampling), None
        if job.prompt_token_ids is not None or (self._raw and job.prompt is not None):
            if job.chat:
                raise ValueError(f"{min(job.chat)}: it is for a chat, and this prompt is raw")
            ids = job.prompt_token_ids
            ids = engine.encode(job.prompt).token_ids if ids is None else ids
            requests = engine.make_requests(ids, params, cache_salt=job.cache_salt)
        else:
            turn = Turn(engine, self._conversation(job))
            ids = engine.require_tokenizer("chat").encode_rendered(turn.text).token_ids
            requests = turn.requests(ids, params, job.cache_salt)

        def result() -> Json:
            found = engine.output(job.prompt, requests)
            for output in found.outputs if turn else ():
                assert turn
                turn.finish(output, params)
            return dataclasses.asdict(found) | ({"input": job.extras} if job.extras else {})

        return Work(job, requests, result, lambda text: turn.plain(text, params) if turn else text)

    def _result(self, work: Work) -> Json:
        for request in work.requests:
            if request.finish_reason == "error":
                own = {} if work.job.request else work.result()
                return own | failure(work.job, str(request.stop_reason))
        return work.result()

    def _conversation(self, job: Job) -> Conversation:
        chat = Conversation.of(job.conversation(self._system), variables=job.variables)
        if not job.chat:
            return chat
        from outrider.server import chat_input, model, protocol  # slow

        fields = job.chat | {"messages": [{"role": "user", "content": ""}], "tools": chat.tools}
        asked = chat_input.conversation(body := protocol.parse(fields, protocol.ChatBody))
        own: Json = {"messages": chat.messages, "variables": asked.variables | chat.variables}
        return replace(
            asked, answer_form=model.answer_grammar(body)[1], template=chat.template, **own
        )

    def _prepare_request(self, job: Job, row: Json) -> Work:
        from outrider.server import errors, fields, protocol, routes  # slow

        if (route := routes.GENERATING.get(str(row.get("url", "/v1/chat/completions")))) is None:
            raise ValueError(f"url: expected one of {', '.join(routes.GENERATING)}")
        given = fields.settled(protocol.parse(row["body"], Json, "body"))
        # The file was written for another service, and the command names the model.
        is_chat = route.body is protocol.ChatBody
        given = self._flags_as_fields(is_chat) | given | {"model": None, "stream": False}
        if self._system is not None:
            if not is_chat:
                raise ValueError("--system: it is only for rows of /v1/chat/completions")
            messages = protocol.parse(given.get("messages"), list[Json], "messages")
            given["messages"] = replace(job, messages=messages).conversation(self._system)
        try:
            reply = route.reply(self._served, protocol.parse(given, route.body))
        except errors.ApiError as error:
            raise ValueError(str(error)) from None

        def result() -> Json:
            body = reply.whole([each.output(index) for index, each in enumerate(reply.requests)])
            response = {"status_code": 200, "request_id": new_id("req_"), "body": body}
            return _batch_row(row) | {"response": response, "error": None}

        return Work(job, reply.requests, result)

    def _flags_as_fields(self, is_chat: bool) -> Json:
        fields = dict(self._sampling)
        if "prediction" in fields:
            fields["prediction"] = {"content": fields["prediction"]}
        if is_chat and "logprobs" in fields:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        return fields

    @cached_property
    def _served(self) -> "ServedModel":
        from outrider.server.model import ServedModel  # slow
        from outrider.server.settings import ServerSettings

        return ServedModel(self._engine, ServerSettings())


def failure(job: Job, message: str) -> Json:
    error = {"code": "invalid_request", "message": f"{job.origin}: {message}"}
    if job.request:
        return _batch_row(job.request) | {"response": None, "error": error}
    return {"error": error} | ({"input": job.extras} if job.extras else {})


def _batch_row(given: Json) -> Json:
    return {"id": new_id("batch_req_"), "custom_id": given.get("custom_id")}
