"""Playing one episode to its end: with tools, in an environment, or through a program."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from millrace.data.calls import Call, Malformed
from millrace.data.prompts import Renderer
from millrace.errors import Refusal
from millrace.job.code import Code
from millrace.job.sections import Agent
from millrace.rewards.scorer import Verdict
from millrace.rollout.dialogue import Dialogue
from millrace.rollout.gateway import Gateway
from millrace.usercode.process import Failed, Overdue
from millrace.vocabulary import Message, Prompt, followed_by

Act = Callable[[str, str], Awaitable[Any]]  # calls a method of the environment


@dataclass(frozen=True)
class Player:
    """What an episode's own code says of it is a verdict; with tools alone, an empty one."""

    code: Code
    renderer: Renderer
    gateway: Gateway
    timeout_score: float | None

    async def play(self, agent: Agent, prompt: Prompt, dialogue: Dialogue) -> Verdict:
        try:
            if agent.program:
                return await self._run(agent, agent.program, prompt, dialogue)
            async with self._environment(agent, dialogue) as act:
                return await self._converse(agent, prompt, dialogue, act)
        except Overdue as error:
            dialogue.finish = "time"
            return Verdict(
                self.timeout_score, mishap="timeout", error=f"the episode's code {error}"
            )
        except (Failed, Refusal) as error:
            cause = self.code.pool.hide_secrets(f"the episode failed:\n{error}")
            return Verdict(mishap="error", error=cause)

    async def _run(self, agent: Agent, program: str, prompt: Prompt, dialogue: Dialogue) -> Verdict:
        with self.gateway.seated(dialogue) as seat:
            arguments = {"endpoint": seat.endpoint, "row": prompt.row}
            try:
                found = await self.code.pool.call(
                    self.code.functions[program], arguments, agent.timeout
                )
            finally:
                if seat.fault:
                    raise seat.fault
        feedback = found["feedback"] and self.code.pool.hide_secrets(found["feedback"])
        return Verdict(found["reward"], feedback, found["extra"])

    async def _converse(
        self, agent: Agent, prompt: Prompt, dialogue: Dialogue, act: Act | None
    ) -> Verdict:
        """Calls go to the tools. Any other turn goes to the environment, or is the answer."""
        chat, steps = json.loads(prompt.chat), list[dict[str, Any]]()
        messages, tools = self.renderer.messages(chat["prompt"]), self.code.schemas(agent) or None
        try:
            async with asyncio.timeout(agent.timeout):
                if act and (opening := await act("reset", prompt.row)):
                    messages = followed_by(messages, self._shown(agent, opening))
                while reply := await dialogue.reply(messages, tools):
                    if reply.calls and not dialogue.spent():
                        results = (
                            self._use(agent, prompt, dialogue, *each) for each in reply.calls
                        )
                        messages = [*messages, reply.message, *await asyncio.gather(*results)]
                    elif act and not reply.calls:
                        steps.append(step := await act("step", reply.text))
                        if step["done"]:
                            break
                        answer = {
                            "role": "user",
                            "content": self._shown(agent, step["observation"]),
                        }
                        messages = [*messages, reply.message, answer]
                    else:
                        break
        except TimeoutError:
            dialogue.finish = "time"
        return _total(steps, self.code.pool.hide_secrets) if act else Verdict()

    async def _use(
        self, agent: Agent, prompt: Prompt, dialogue: Dialogue, id: str, call: Call | Malformed
    ) -> Message:
        """Whatever the policy may have caused goes back to it as text."""
        known = {tool.rpartition(":")[2]: tool for tool in agent.tools}
        name, began = "" if isinstance(call, Malformed) else call[0], time.monotonic()
        if isinstance(call, Malformed):
            text, failed = f"Error: {call}", True
        elif name not in known:
            text = f"Error: there is no tool {name!r:.80}; there is {', '.join(known)}"
            failed = True
        else:
            arguments = {"arguments": call[1], "row": prompt.row}
            function = self.code.functions[known[name]]
            try:
                text, failed = await self.code.pool.call(function, arguments, agent.tool_timeout)
            except (Overdue, Failed) as error:
                if known[name] == "python":  # its program's faults are outcomes, so this is ours
                    raise Failed(f"the sandbox failed: {error}") from None
                text, failed = f"Error: {name} {error}", True
        dialogue.count(calls=1, errors=failed, seconds=time.monotonic() - began)
        content = self._shown(agent, text)
        return {
            "role": "tool",
            "tool_call_id": id,
            "name": name if name in known else "error",
            "content": content,
        }

    @asynccontextmanager
    async def _environment(self, agent: Agent, dialogue: Dialogue) -> AsyncIterator[Act | None]:
        if not agent.environment:
            yield None
            return
        async with self.code.pool.holding(self.code.functions[agent.environment]) as process:

            async def act(method: str, argument: str) -> Any:
                began, arguments = time.monotonic(), {"method": method, "argument": argument}
                result = await process.call(arguments, agent.tool_timeout)
                dialogue.count(seconds=time.monotonic() - began)
                return result

            try:
                yield act
            finally:
                with suppress(Failed, Overdue):
                    if process.ready:
                        await act("close", "")

    def _shown(self, agent: Agent, text: str) -> str:
        """Its start and its end, if it is too long; an error is usually at the end."""
        text, half = self.code.pool.hide_secrets(text), agent.max_output // 2
        if len(text) > agent.max_output:
            gap = f"\n[{len(text) - 2 * half} characters left out]\n"
            text = text[:half] + gap + text[len(text) - half :]
        return text.encode(errors="replace").decode()


def _total(steps: list[dict[str, Any]], hide: Callable[[str], str]) -> Verdict:
    extra = Counter[str]()
    for step in steps:
        extra.update(step["extra"])
    rewards = [step["reward"] for step in steps]
    feedback = hide("\n".join(step["feedback"] for step in steps if step["feedback"]))
    return Verdict(None if None in rewards else sum(rewards), feedback or None, dict(extra))
