"""The policy as an OpenAI-compatible server on loopback, for programs to talk to."""

import asyncio
import hashlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import uvicorn
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from millrace.data.calls import Malformed
from millrace.data.chat import with_arguments
from millrace.data.rows import as_message, as_tools
from millrace.errors import Refusal, located
from millrace.rollout.dialogue import Dialogue, Reply

MODEL = "policy"
MAX_BODY_BYTES = 16 * 2**20
_SILENCE = Reply({"role": "assistant", "content": ""}, "", [], True, (0, 0))


class _Asked(BaseModel):
    """Whatever would change the sampled distribution is ignored."""

    messages: list[Any] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


@dataclass
class Seat:
    """One program's access to its episode."""

    dialogue: Dialogue
    endpoint: dict[str, str]
    warned: bool = False  # whether it has been given the empty reply that tells of a limit
    fault: Exception | None = None  # of ours


class Gateway:
    def __init__(self) -> None:
        self._seats: dict[bytes, Seat] = {}
        self._url = ""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"])]
        app = Starlette(routes=[*routes, Route("/v1/models", self._models)])
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, ws="none")
        config.timeout_keep_alive = 3600  # or a client may send on a connection as it closes
        server = uvicorn.Server(config)
        server.capture_signals = nullcontext  # type: ignore[assignment]
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                server.should_exit = server.force_exit = True
                await task

    @contextmanager
    def seated(self, dialogue: Dialogue) -> Iterator[Seat]:
        key = secrets.token_urlsafe(24)
        seat = Seat(dialogue, {"base_url": self._url, "api_key": key, "model": MODEL})
        self._seats[index := _index(f"Bearer {key}")] = seat
        try:
            yield seat
        finally:
            del self._seats[index]

    async def _models(self, request: Request) -> Response:
        if _index(request.headers.get("authorization", "")) not in self._seats:
            return _error(401, "the key is not that of a running episode")
        listed = {"id": MODEL, "object": "model", "created": 0, "owned_by": "millrace"}
        return JSONResponse({"object": "list", "data": [listed]})

    async def _complete(self, request: Request) -> Response:
        if not (seat := self._seats.get(_index(request.headers.get("authorization", "")))):
            return _error(401, "the key is not that of a running episode")
        if int(request.headers.get("content-length", MAX_BODY_BYTES)) >= MAX_BODY_BYTES:
            return _error(413, f"the body must state a length below {MAX_BODY_BYTES}")
        try:
            asked = _Asked.model_validate_json(await request.body())
            messages = [as_message(m, f"'messages[{i}]") for i, m in enumerate(asked.messages)]
        except ValidationError as error:
            return _error(400, located(error.errors())[0])
        except (ValueError, ClientDisconnect) as error:
            return _error(400, str(error))
        tools = None if asked.tool_choice == "none" else as_tools(asked.tools)
        limit = asked.max_completion_tokens or asked.max_tokens
        stop = list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop or ()))
        try:
            turns = (seat.dialogue.reply(messages, tools, limit, stop) for _ in range(asked.n or 1))
            found = await asyncio.gather(*turns)
        except Refusal as error:
            return _error(400, str(error))
        except Exception as error:
            seat.fault = error
            return _error(400, "generation failed, and the episode will be played again")
        if not any(found):
            if seat.warned:
                return _error(
                    400, f"the episode is out of {seat.dialogue.finish}", "context_length_exceeded"
                )
            seat.warned = True
        replies = [reply or _SILENCE for reply in found]
        for _, call in (each for reply in replies for each in reply.calls):
            seat.dialogue.count(calls=1, errors=isinstance(call, Malformed))
        return _answer(asked, replies)


def _answer(asked: _Asked, replies: list[Reply]) -> Response:
    read, written = replies[0].usage[0], sum(reply.usage[1] for reply in replies)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": MODEL}
    choices = [_choice(index, reply) for index, reply in enumerate(replies)]
    if not asked.stream:
        body = head | {"object": "chat.completion", "choices": choices, "usage": usage}
        return Response(json.dumps(body), media_type="application/json")
    # A turn is parsed for calls as a whole, so its stream has it in one piece.
    chunks: list[dict[str, Any]] = []
    for choice in choices:
        delta, index = choice["message"], {"index": choice["index"]}
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        chunks.append({"choices": [index | {"delta": delta, "finish_reason": None}]})
        chunks.append(
            {"choices": [index | {"delta": {}, "finish_reason": choice["finish_reason"]}]}
        )
    if (asked.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])
    return Response(text, media_type="text/event-stream")


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    message, reason = dict(reply.message), "length" if reply.cut else "stop"
    if message.get("tool_calls"):
        message = with_arguments(message, json.dumps)
        message["content"], reason = message["content"] or None, "tool_calls"
    return {"index": index, "message": message, "finish_reason": reason}


def _error(status: int, message: str, code: str | None = None) -> Response:
    body = {"error": {"message": message, "type": "invalid_request_error", "code": code}}
    return Response(json.dumps(body), status, media_type="application/json")


def _index(authorization: str) -> bytes:
    """Keys are looked up by digest, so that timing says nothing about them."""
    return hashlib.sha256(authorization.encode()).digest()
