"""Built-in rewards. Each has the signature of a user's own, and gives 0 if it finds no answer."""

from millrace.rewards.checks import choice, exact, format, math, reasoning_gym, regex
from millrace.rewards.programs import code
from millrace.rewards.remote import http, judge

__all__ = ["choice", "code", "exact", "format", "http", "judge", "math", "reasoning_gym", "regex"]
