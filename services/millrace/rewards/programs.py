"""The reward that runs the policy's program against its row's tests."""

import json
import re
import secrets
import time
from typing import Any

from millrace.rewards.checks import answer_of

Test = str | tuple[str, str]  # Python that asserts; or an input and the output that is right
_ALL_TESTS_SECONDS = 45

# The word that shows that the test ran to its end is not in the file, which the program can read.
_HARNESS = """
def main():
    import json, os, sys
    program, test, word = json.loads(sys.stdin.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    names, out, write = {"__name__": "solution"}, os.dup(1), os.write
    exec(compile(program, "solution.py", "exec"), names)
    exec(compile(test, "test.py", "exec"), names)
    write(out, word.encode())
main()
"""


def code(
    completion: str,
    row: dict[str, Any],
    *,
    seconds: float = 5,
    memory_mb: int = 512,
    partial: bool = False,
) -> dict[str, Any]:
    """1 if the last block of Python passes every test; if `partial`, the share that it passes."""
    tests, text = _tests(row), completion.rpartition("</think>")[2]
    blocks = re.findall(r"```(?:py\w*)?[ \t]*\r?\n(.*?)(?:```|\Z)", text, re.DOTALL | re.IGNORECASE)
    program = next(filter(str.strip, reversed(blocks)), text)
    passed, feedback, deadline = 0, None, time.monotonic() + max(_ALL_TESTS_SECONDS, seconds)
    for test in tests:
        if time.monotonic() > deadline:
            feedback = feedback or "The program was too slow for all the tests to be run."
            break
        fault = (
            _fault(program, test, seconds, memory_mb) if program.strip() else "There is no program."
        )
        passed, feedback = passed + (fault is None), feedback or fault
        if fault and not partial:
            break
    return {
        "reward": passed / len(tests) if partial else passed == len(tests),
        "feedback": feedback,
    }


def _fault(program: str, test: Test, seconds: float, memory_mb: int) -> str | None:
    from millrace.usercode.jail import Run
    from millrace.usercode.sandbox import run_sandboxed

    if isinstance(test, str):
        word = secrets.token_hex(16)
        outcome = run_sandboxed(
            Run(_HARNESS, json.dumps([program, test, word]), seconds, memory_mb)
        )
        if word in outcome.stdout and not outcome.overrun:
            return None
        fault = outcome.fault or "The program ended before the test did."
        shown = re.sub(r'  File "/program/main.py".*\n(    .*\n)*', "", fault)
        return f"This test failed:\n{test[:1000]}\n{shown}"
    outcome = run_sandboxed(Run(program, test[0], seconds, memory_mb))
    lines = [
        [line.rstrip() for line in each.strip().splitlines()] for each in (outcome.stdout, test[1])
    ]
    if not outcome.fault and lines[0] == lines[1]:
        return None
    wrong = f"It printed {outcome.stdout[:500]!r}, and {test[1][:500]!r} is right."
    return f"On the input {test[0][:500]!r}:\n{outcome.fault or wrong}"


def _tests(row: dict[str, Any]) -> list[Test]:
    """As we, MBPP, HumanEval, APPS or verl's coding sets keep them."""
    places = ("tests", "test_list", "test", "input_output")
    given = next((row[name] for name in places if row.get(name)), None)
    if given is None and "reward_model" in row:
        given = answer_of(row)
    if isinstance(given, str) and given.lstrip()[:1] in ("[", "{"):
        given = json.loads(given)
    if isinstance(given, str):
        given = [f"{given}\ncheck({row['entry_point']})" if row.get("entry_point") else given]
    if (
        isinstance(given, dict)
        and {"inputs", "outputs"} <= given.keys()
        and not given.get("fn_name")
    ):
        given = [
            {"input": i, "output": o}
            for i, o in zip(given["inputs"], given["outputs"], strict=True)
        ]
    setup, tests = row.get("test_setup_code") or "", list[Test]()
    for test in given if isinstance(given, list) else ():
        if isinstance(test, dict) and all(
            type(test.get(key)) is str for key in ("input", "output")
        ):
            tests.append((test["input"], test["output"]))
        elif isinstance(test, str):
            tests.append(f"{setup}\n{test}".lstrip("\n"))
    if not tests or len(tests) != len(given or ()):
        raise ValueError("the row's 'tests' must be Python that asserts, or {input, output} texts")
    return tests
