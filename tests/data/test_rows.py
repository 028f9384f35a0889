import json

import pytest

from millrace.data.order import Order
from millrace.data.rows import RowFile, read_rows
from millrace.errors import Refusal
from tests.support import write_lines

ROWS = [
    {"prompt": "é\u2028", "answer": 7},
    {"prompt": [{"role": "user", "content": "b", "name": "n"}], "answer": "1/2", "agent": "own"},
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        "\n" + TEXT.replace("\n", "\n \n"),
        TEXT[:-1],
    ],
    ids=["clean", "bom", "crlf", "empty-lines", "no-last-newline"],
)
def test_rows_keep_their_own_values_however_the_file_was_saved(tmp_path, text):
    (path := tmp_path / "rows").write_bytes(text.encode())
    file = RowFile("rows.jsonl", path, "source")
    assert [json.loads(file[index].json) for index in range(len(file))] == ROWS
    assert [file[0].agent, file[1].agent] == ["source", "own"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut sho', r"not JSON \(Unterminated string starting at column 12"),
        (b"[1]", "one JSON object, not a list"),
        (b'{"Prompt": "a"}', r"'prompt' is missing; the row has \['Prompt'\]"),
        (b'{"prompt": 7}', "'prompt' must be text or a list of messages, not 7"),
        (b'{"prompt": [{"content": "a"}]}', r"'prompt\[0\]' must be a message"),
        (b'{"prompt": [{"role": "user", "content": [1]}]}', r"'prompt\[0\].content' must be text"),
        (b'{"prompt": "a", "agent": 3}', "'agent' must be a name"),
        (b'{"prompt": "a", "Agent": "b"}', "'Agent' would be ignored"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (17 * 2**20), "at most 16 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, line, message):
    (path := tmp_path / "rows").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(Refusal, match=f"^rows.jsonl, line 3: .*{message}"):
        list(read_rows("rows.jsonl", path))


def test_an_empty_file_is_refused(tmp_path):
    (path := tmp_path / "rows").write_text("\n")
    with pytest.raises(Refusal, match="has no rows"):
        RowFile("rows.jsonl", path, None)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(tmp_path):
    files = [
        RowFile(name, write_lines(tmp_path / name, [{"prompt": "a"}] * size), None)
        for name, size in (("a", 12), ("b", 5))
    ]

    def epoch(seed, number):
        draws = [Order(files, seed)[17 * number + index] for index in range(17)]
        assert {draw.epoch for draw in draws} == {number}
        return [(draw.row.source, draw.position) for draw in draws]

    in_order = [("a", index) for index in range(12)] + [("b", index) for index in range(5)]
    shuffled = [epoch(0, 0), epoch(0, 1), epoch(1, 0)]
    assert epoch(None, 1) == in_order
    assert all(sorted(each) == in_order for each in shuffled)
    assert len({tuple(each) for each in [in_order, *shuffled]}) == 4
