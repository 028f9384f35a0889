import hashlib

import pytest
from fastapi.testclient import TestClient

from millrace.api.service import create_app

ROWS = b'{"prompt": "hi", "answer": "a"}\n'
DIGEST = hashlib.sha256(ROWS).hexdigest()


@pytest.fixture
def api(settings):
    with TestClient(create_app(settings), headers={"Authorization": "Bearer user-token"}) as http:
        assert http.post("/v1/files", content=ROWS).json() == {"digest": DIGEST, "size": len(ROWS)}
        yield http


@pytest.fixture
def body(models):
    def make(job_id=None, digest=DIGEST, **settings):
        job = {"model": str(models()), "data": "rows.jsonl", "reward": "exact"} | settings
        return {"id": job_id, "job": job, "files": {"rows.jsonl": digest}}

    return make
