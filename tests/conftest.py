import os
import shutil
import uuid
from functools import cache

import pytest

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# The models are tiny, and threads that spin for a busy core make them many times slower.
os.environ["OMP_NUM_THREADS"] = "1"

from tests import tiny


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a tiny model, made once for each set of arguments."""
    return cache(lambda *args, **kw: tiny.make_model(tmp_path_factory.mktemp("model"), *args, **kw))


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    from millrace.launch import redis_server
    from millrace.launch.stack import free_port
    from millrace.launch.supervisor import Child

    folder, port = tmp_path_factory.mktemp("redis"), free_port()
    (folder / "redis.conf").write_text(redis_server.configuration(port, "password"))
    command = [redis_server.find_server(), str(folder / "redis.conf")]
    server = Child("redis", command, lambda: [os.environ], folder / "log")
    yield f"redis://:password@127.0.0.1:{port}"
    server.stop()


@pytest.fixture(scope="session")
def bubblewrap():
    from millrace.launch.conda import installed

    if not shutil.which("bwrap"):
        found = installed("bubblewrap >=0.8", "bwrap", "bubblewrap")
        os.environ["PATH"] += os.pathsep + os.path.dirname(found)


@pytest.fixture
def settings(redis_url, tmp_path):
    from millrace.settings import Settings

    (tmp_path / "worker_secret").write_text("worker-secret")
    return Settings(
        storage=tmp_path / "storage",
        redis_url=redis_url,
        namespace=uuid.uuid4().hex,
        token="user-token",
        cache=tmp_path / "cache",
        worker_secret_file=tmp_path / "worker_secret",
    )


@pytest.fixture
def bus(settings):
    from millrace.bus.connection import Bus

    connected = Bus.connect(settings)
    yield connected
    connected.redis.close()
