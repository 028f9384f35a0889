"""Rewards for the recipes."""

import re


def first_number(completion: str, row: dict) -> float:
    """1 if the first number in the completion is the answer."""
    return float(re.findall(r"\d+", completion)[:1] == [str(row["answer"])])


def last_number(completion: str, row: dict) -> float:
    """1 if the last number in the completion is the answer."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(row["answer"])])


def only_word(completion: str, row: dict) -> float:
    """1 if the completion names the answer and no other word of the list."""
    listed = set(row["prompt"].rpartition("? ")[2].split(", "))
    return float(listed & set(re.findall(r"[a-z]+", completion.lower())) == {row["answer"]})
