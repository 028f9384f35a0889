import json

import numpy as np
import pytest

from millrace.data.prompts import Renderer
from millrace.data.rows import Row
from millrace.data.tokenizer import load_vocabulary
from millrace.errors import Refusal
from millrace.rollout.episodes import request_for, sample_seed
from millrace.vocabulary import Prompt, Ticket
from tests import tiny


def tokens(folder, prompt, system=None, **template_args):
    vocabulary = load_vocabulary(tiny.exact_spec(folder))
    row = Row("rows.jsonl", "line 4", "{}", prompt, "default")
    (ids,) = Renderer(vocabulary, system, template_args).encode([row])
    return "".join(vocabulary.tokenizer.convert_ids_to_tokens(ids.tolist()))


def test_a_template_gives_one_bos_and_takes_its_arguments(models):
    assert tokens(models(), "hi") == "<begin>u:hi<turn>a:"
    assert tokens(models(), "hi", "be", think=False) == "<begin>s:be<turn>u:hi<turn>no.a:"


def test_a_rows_own_system_message_wins(models):
    messages = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]
    assert tokens(models(), messages, "job") == "<begin>s:own<turn>u:hi<turn>a:"


def test_a_base_model_reads_text_as_it_is_and_refuses_messages(models):
    assert tokens(models(template=None), "hi") == "<begin>hi"
    with pytest.raises(Refusal, match="line 4: the model has no chat template"):
        tokens(models(template=None), [{"role": "user", "content": "hi"}])


def test_text_that_cannot_be_encoded_is_refused_with_its_place(models):
    with pytest.raises(Refusal, match=r"line 4: .* surrogate"):
        tokens(models(), "a\ud83d")


def test_every_listed_stop_id_and_stop_string_ends_a_sample(tmp_path):
    (tiny.make_model(tmp_path) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [0, 2]})
    )
    vocabulary = load_vocabulary(tiny.exact_spec(tmp_path))
    prompt = Prompt(Ticket(0), "default", "{}", np.int32([1]), 1, 9, 1.0, 0)
    stops = request_for(prompt, vocabulary, 0, ["bc"]).ends
    endings = [[3, 0], [3, 2], [3, 4, 5], [3, 4], [3, tiny.SIZE + 5]]
    assert list(map(stops, endings)) == [True, True, True, False, False]
    assert vocabulary.decode([3, tiny.SIZE + 5, 4, 2]) == "ab"


def test_no_two_samples_share_a_seed():
    tickets = [Ticket(number, evaluation) for number in range(9) for evaluation in (None, 0)]
    seeds = {
        sample_seed(job, ticket, index)
        for job in range(3)
        for ticket in tickets
        for index in range(8)
    }
    assert len(seeds) == 3 * 18 * 8
