"""Travels with any reward beside it that imports it."""

import re


def last_number(text):
    return next(reversed(re.findall(r"\d+", text)), None)
