"""A service's configuration, from `MILLRACE_*` variables. docs/services.md lists them."""

import hmac
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from millrace.errors import Refusal

Secret = Literal["token", "worker_secret", "redis_password"]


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
    device: str | None = None
    device_id: str | None = None
    device_memory_gb: PositiveFloat | None = None
    pool: str | None = None
    vllm_args: dict[str, Any] = {}
    rendezvous: str = "env://"

    token: SecretStr | None = None
    token_file: Path | None = None
    worker_secret_file: Path | None = None
    redis_password_file: Path | None = None

    def secret(self, name: Secret) -> str:
        """Refuses to go on without it."""
        if name == "token" and self.token is not None:
            return self.token.get_secret_value()
        variable, path = f"MILLRACE_{name.upper()}_FILE", getattr(self, f"{name}_file")
        try:
            value: str = path.read_text().strip() if path else ""
        except OSError as error:
            raise Refusal(f"{variable}: {error}") from None
        if not value:
            raise Refusal(f"{variable} must name a file that holds a secret")
        return value


def bears(authorization: str, secret: str) -> bool:
    """Whether an authorization header holds the secret, compared in constant time."""
    scheme, _, offered = authorization.partition(" ")
    return hmac.compare_digest(offered.encode(), secret.encode()) and scheme.lower() == "bearer"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
