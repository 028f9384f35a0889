"""A service's configuration, from `MILLRACE_*` variables. docs/services.md lists them."""

import hmac
import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import Field, FilePath, PositiveFloat, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from millrace.errors import Refusal

SECRET_PREFIX = "MILLRACE_SECRET_"

Secret = Literal["token", "worker_secret", "redis_password", "sandbox_secret"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MILLRACE_", env_ignore_empty=True)

    storage: Path = Path("millrace-storage")
    url: str = "http://127.0.0.1:8000"
    redis_url: str = "redis://127.0.0.1:6379"
    namespace: str = "millrace"
    bind: str = "127.0.0.1"
    advertise: str | None = None
    port: int | None = None
    weights_port: int = 0
    relay_port: int = 0
    device: str | None = None
    device_id: str | None = None
    device_memory_gb: PositiveFloat | None = None
    pool: str | None = None
    vllm_args: dict[str, Any] = {}
    rendezvous: str = "env://"
    cache: Path = user_cache_path("millrace")
    lapse_seconds: Annotated[float, Field(ge=1, le=3600)] = 10.0
    stall_seconds: PositiveFloat = 30.0
    log_format: Literal["text", "json"] = "text"

    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    tls_ca_file: FilePath | None = None

    token: SecretStr | None = None
    token_file: Path | None = None
    worker_secret_file: Path | None = None
    redis_password_file: Path | None = None
    sandbox_secret_file: Path | None = None

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise Refusal("set both MILLRACE_TLS_CERT_FILE and MILLRACE_TLS_KEY_FILE, or neither")
        return self

    def listener(self, default_port: int) -> dict[str, Any]:
        """Options for uvicorn."""
        return {
            "host": self.bind,
            "port": default_port if self.port is None else self.port,
            "ssl_certfile": self.tls_cert_file,
            "ssl_keyfile": self.tls_key_file,
            "timeout_graceful_shutdown": 5,  # event streams never end by themselves
            "log_config": None,
            "access_log": False,
        }

    def trust(self) -> ssl.SSLContext:
        """How to verify another service's certificate."""
        return ssl.create_default_context(cafile=self.tls_ca_file)

    def tokens(self) -> dict[str, str]:
        """Each user's token with its owner. A line is `NAME TOKEN`, or a token alone."""
        tokens = {}
        for number, words in enumerate(map(str.split, self.secret("token").splitlines()), 1):
            if words and not words[0].startswith("#"):
                if len(words) > 2 or words[-1] in tokens:
                    raise Refusal(f"MILLRACE_TOKEN_FILE, line {number}: write NAME TOKEN, once")
                tokens[words[-1]] = words[0] if len(words) == 2 else "default"
        if not tokens or self.secret("worker_secret") in tokens:
            raise Refusal("MILLRACE_TOKEN_FILE must hold a token that is not the workers' secret")
        return tokens

    def secret(self, name: Secret) -> str:
        """Refuses to go on without it."""
        if name == "token" and self.token is not None:
            return self.token.get_secret_value()
        variable, path = f"MILLRACE_{name.upper()}_FILE", getattr(self, f"{name}_file")
        try:
            value: str = path.read_text("utf-8-sig").strip() if path else ""
        except (OSError, UnicodeError) as error:
            raise Refusal(f"{variable}: {error}") from None
        if not value:
            raise Refusal(f"{variable} must name a file that holds a secret")
        return value


def job_secrets(names: Sequence[str]) -> dict[str, str]:
    """The values that the operator has set aside for jobs that name them."""
    for name in (name for name in names if not os.environ.get(SECRET_PREFIX + name)):
        raise Refusal(f"secrets: the rollout workers have no {SECRET_PREFIX}{name}")
    return {name: os.environ[SECRET_PREFIX + name] for name in names}


def bears(authorization: str, secret: str) -> bool:
    """Whether an authorization header holds the secret, compared in constant time."""
    scheme, _, offered = authorization.partition(" ")
    return hmac.compare_digest(offered.encode(), secret.encode()) and scheme.lower() == "bearer"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
