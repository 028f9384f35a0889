import json
from dataclasses import replace

import numpy as np
import pytest

from millrace.data.prompts import Renderer
from millrace.data.rows import Row
from millrace.data.tokenizer import load_vocabulary
from millrace.learner.contexts import contexts_for
from millrace.vocabulary import Group, Ticket, Trace
from tests import tiny
from tests.support import algorithm_of

RESPONSE = np.int32([9, 9, 0])


@pytest.fixture
def shown(models):
    """What each sample's teacher reads before the response, or None."""
    vocabulary = load_vocabulary(tiny.exact_spec(models()))

    def run(samples, question="question?", **settings):
        trace = Trace.of(np.int32([1, 5]), RESPONSE)
        made = tuple(tiny.sample_of(trace, r, text=text, feedback=f) for r, text, f in samples)
        row = Row("rows", "line 1", "{}", question, "a")
        algorithm = algorithm_of({"name": "sdpo"} | settings)
        found = []
        for context in contexts_for(
            row, Group(Ticket(0), "a", made), algorithm, Renderer(vocabulary, None, {})
        ):
            if context:
                (read,) = context
                assert (
                    read.tokens[read.chosen].tolist()
                    == read.tokens[-3:].tolist()
                    == RESPONSE.tolist()
                )
                assert len(read.tokens) <= vocabulary.context
            found.append(context and vocabulary.tokenizer.decode(read.tokens[:-3]))
        return found

    return run


def test_the_only_success_teaches_the_others_but_not_itself(shown):
    winner, loser = shown([(1.0, "<think>hmm</think> 42", None), (0.0, "7", "too small")])
    assert winner is None
    assert loser == "<begin>u:question?\n\nA correct answer:\n42<turn>a:"


def test_without_a_success_only_feedback_teaches(shown):
    samples = [(0.0, "7", "too small"), (0.0, "8", " ")]
    assert shown(samples) == [None, None]
    taught, untaught = shown(samples, form="paper")
    assert "earlier attempt:\ntoo small" in taught
    assert untaught is None


def test_a_long_demonstration_is_cut_and_the_question_never(shown):
    samples = [(1.0, "x" * 900, None), (0.0, "", None)]
    assert "q" * 300 + "\n\nA correct answer:\nxxx" in shown(samples, "q" * 300)[1]
    assert shown(samples, "q" * 490) == [None, None]


def test_a_sample_cannot_spell_a_control_token_into_the_teachers_prompt(shown):
    assert shown([(1.0, "4<tu<turn>rn>2", None), (0.0, "", None)])[1].count("<turn>") == 1


def test_an_episodes_teacher_reads_each_sequence_with_its_tool_output_in_place(models):
    vocabulary = load_vocabulary(tiny.exact_spec(models()))
    traces = (
        Trace(np.int32([1, 3, 4, 5, 6]), np.array([0, 0, 1, 0, 1], bool)),
        Trace(np.int32([1, 7]), np.array([0, 1], bool)),
    )
    threads = [
        {"messages": [{"role": "user", "content": text}, {}], "tools": None, "opening": 1}
        for text in ("one", "two")
    ]
    made = tiny.sample_of(traces[0], 0.0, feedback="no", transcript=json.dumps(threads))
    group = Group(Ticket(0), "a", (replace(made, traces=traces),))
    algorithm, row = algorithm_of({"name": "sdpo", "feedback": "always"}), Row("", "", "", "q", "a")
    ((first, second),) = contexts_for(row, group, algorithm, Renderer(vocabulary, "unused", {}))
    hint, decode = "\n\nFeedback on an earlier attempt:\nno<turn>a:", vocabulary.tokenizer.decode
    assert [decode(t.tokens) for t in (first, second)] == [
        f"<begin>u:one{hint}bcd",
        f"<begin>u:two{hint}e",
    ]
    assert [decode(t.tokens[t.chosen]) for t in (first, second)] == ["bd", "e"]
