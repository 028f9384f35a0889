import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from millrace.job.code import running_code
from millrace.rewards.scorer import Case
from tests.support import inputs_of, job_with


class Rewards:
    """A job's rewards in their child processes, as a rollout worker has them."""

    def __init__(self, folder):
        self.folder, self._runner, self._stack = folder, asyncio.Runner(), AsyncExitStack()

    def start(self, reward, files=(), values=None, **settings):
        for name, text in dict(files).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.job = job_with(reward=reward, **settings)
        code = running_code(self.job, inputs_of(self.folder), values or {}, self.folder.parent)
        self._scorer = self._runner.run(self._stack.enter_async_context(code)).scorer
        return self

    def score(self, *texts, row=None, **case):
        case = Case(texts, json.dumps(row or {}), **case)
        return self._runner.run(self._scorer.score(self.job.reward_for(case.agent), case))

    def one(self, text, row=None, **case):
        return self.score(text, row=row, **case)[0]

    def close(self):
        self._runner.run(self._stack.aclose())
        self._runner.close()


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "job").mkdir()
    yield (made := Rewards(tmp_path / "job"))
    made.close()
