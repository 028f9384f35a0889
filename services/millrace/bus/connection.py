"""The Redis client, and the prefix that keeps one stack's keys apart from another's."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisError
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from millrace.settings import Settings


@dataclass(frozen=True)
class Bus:
    redis: Any  # redis-py annotates each reply as a union of every protocol and mode
    namespace: str
    lapse: float = 10.0  # the seconds of silence after which a process counts as dead

    @classmethod
    def connect(cls, settings: Settings, patient: bool = True) -> Bus:
        """A patient client's commands wait until Redis is back; another's fail within seconds."""
        url = urlsplit(settings.redis_url)
        secure = {"ssl_ca_certs": settings.tls_ca_file} if url.scheme == "rediss" else {}
        client = Redis.from_url(
            settings.redis_url,
            password=url.password or settings.secret("redis_password"),
            protocol=2,
            socket_timeout=8 if patient else 2,  # above the longest blocking read
            socket_connect_timeout=2,
            retry=Retry(ConstantBackoff(0.25), -1 if patient else 1),
            **secure,
        )
        return cls(client, settings.namespace, settings.lapse_seconds)

    def key(self, *parts: str) -> str:
        return ":".join((self.namespace, *parts))

    def fault(self) -> str | None:
        """Why Redis cannot be used now, if it cannot."""
        try:
            version = self.redis.info("server")["redis_version"]
        except RedisError as error:
            return str(error)
        return None if int(str(version).split(".")[0]) >= 7 else f"version {version} is below 7.0"
