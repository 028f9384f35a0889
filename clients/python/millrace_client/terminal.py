"""What the commands print. Text from users and models is shown, never interpreted."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from millrace_client.errors import ClientError, Refused

EXIT_STATUS = {"done": 0, "failed": 1, "cancelled": 1, "paused": 1, "refused": 2}


def plain(text: str) -> str:
    """Spells out control characters, which a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def say(text: str, error: bool = False) -> None:
    file = sys.stderr if error else sys.stdout
    encoding = file.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


@contextmanager
def reporting(
    refusals: tuple[type[Exception], ...] = (), failures: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turns the errors that a user can act on into a message and an exit status."""
    refusals, failures = (Refused, *refusals), (ClientError, *failures)
    try:
        yield
    except refusals as error:
        say(f"refused: {error}", error=True)
        sys.exit(2)
    except BrokenPipeError:  # as after `| head`
        os._exit(0)
    except failures as error:
        say(f"failed: {error}", error=True)
        sys.exit(1)
