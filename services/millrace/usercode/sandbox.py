"""Where the policy's programs run: at MILLRACE_SANDBOX_URL if that is set, and otherwise here."""

import os
import ssl
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from millrace.errors import Refusal, describe
from millrace.usercode.jail import Outcome, Run, SandboxFault, run_jailed


def run_sandboxed(run: Run) -> Outcome:
    """A failure of the sandbox raises; whatever the program does is an outcome."""
    if not (url := os.environ.get("MILLRACE_SANDBOX_URL")):
        return run_jailed(run)
    texts = {k: getattr(run, k).encode(errors="replace").decode() for k in ("program", "stdin")}
    reply = _client().post(f"{url.rstrip('/')}/v1/run", json=asdict(run) | texts)
    return Outcome(**reply.raise_for_status().json())


def require_sandbox() -> None:
    """Refuses unless a program runs. A service that is still starting is waited for."""
    try:
        if (outcome := run_sandboxed(Run("print(1)", seconds=30))).stdout != "1\n":
            raise SandboxFault(outcome.fault)
    except Exception as error:
        raise Refusal(
            f"the policy's code needs a sandbox, and there is none ({describe(error)}). Install "
            "bubblewrap 0.8 or newer and allow user namespaces, or set MILLRACE_SANDBOX_URL."
        ) from None


@cache
def _client() -> Any:
    import httpx

    secret = Path(os.environ["MILLRACE_SANDBOX_SECRET_FILE"]).read_text().strip()
    trust = ssl.create_default_context(cafile=os.environ.get("MILLRACE_TLS_CA_FILE") or None)
    return httpx.Client(
        headers={"Authorization": f"Bearer {secret}"},
        transport=httpx.HTTPTransport(verify=trust, retries=7),  # for half a minute
        trust_env=False,
        timeout=httpx.Timeout(None, connect=10),
    )
