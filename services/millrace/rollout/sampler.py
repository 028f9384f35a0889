"""An engine as coroutines use it."""

import asyncio

from millrace.engines.protocol import Completion, Engine, Request


class Sampler:
    """Requests that are made in one turn of the event loop are admitted together, in order."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests: list[Request] = []
        self._futures: list[asyncio.Future[list[Completion]]] = []

    async def generate(self, request: Request) -> list[Completion]:
        requests, futures, index = self._requests, self._futures, len(self._requests)
        requests.append(request)
        await asyncio.sleep(0)
        if requests is self._requests:
            self._requests, self._futures = [], []
            futures += map(asyncio.wrap_future, self._engine.generate(requests))
        # An engine resolves each future that it has handed out, so none may be cancelled.
        return await asyncio.shield(futures[index])
