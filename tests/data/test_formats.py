"""Files as people save them, through to the rows that a job trains on."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
from datetime import date

import pyarrow
import pytest
from compression import zstd
from pyarrow import parquet

from millrace.data.libraries import read_hub
from millrace.errors import Refusal
from tests.support import job_with, tables_of, write_lines

ROWS = [
    {"prompt": 'é\u2028 "a", b;\nc', "answer": "007"},
    {"prompt": "second", "answer": "1.50"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"é\u2028 ""a"", b;\nc",007\nsecond,1.50\n'


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def separated(mark):
    return (
        CSV.replace("prompt,", f"prompt{mark}")
        .replace('",0', f'"{mark}0')
        .replace("d,", f"d{mark}")
    )


@pytest.fixture
def read(tmp_path):
    def rows(name, content, **source):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(tables_of(job_with(data={"path": name} | source), tmp_path).training.rows())

    return rows


SAVED = {
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "gaps.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no-suffix": LINES[:-1],
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": "\ufeff\r\n" + json.dumps(ROWS, ensure_ascii=False),
    "clean.csv": CSV,
    "EXCEL.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "padded.csv": separated(", "),
    "tabs.tsv": separated("\t"),
    "tabs.csv": separated("\t"),
    "title.csv": "My prompts,\n,\n" + CSV + ",\n\n",
    "spaces.csv": CSV.replace("prompt,answer", " prompt , answer,"),
    "joined.csv": CSV.replace("second", "prompt,answer\nsecond"),
    "a.parquet": as_parquet(ROWS),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.jsonl.zst": b"".join(zstd.compress(line) for line in LINES.encode().splitlines(True)),
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_keep_their_own_values_however_the_file_was_saved(read, name):
    assert [json.loads(row.json) for row in read(name, SAVED[name])] == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "Prompt,ANSWER,Agent\nq,007,a"), ("b", '{"Prompt":"q","ANSWER":"007","Agent":"a"}')],
)
def test_our_own_fields_may_have_any_letter_case(read, name, content):
    (row,) = read(name, content)
    record = json.loads(row.json)
    assert (row.prompt, row.agent, record["answer"], record["ANSWER"]) == ("q", "a", "007", "007")


def test_values_keep_their_types_and_no_nulls_are_invented(read):
    rows = [{"prompt": "a", "answer": 7, "big": 2**70}, {"prompt": "b", "answer": [0.1, None]}]
    assert [json.loads(row.json) for row in read("a.json", json.dumps(rows))] == rows
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u", "name": "n"}]
    (row,) = read("a.parquet", as_parquet([{"prompt": chat, "day": date(2024, 1, 2)}]))
    assert (row.prompt, json.loads(row.json)["day"]) == (chat, "2024-01-02")


GOOD = '{"prompt": "a"}\n\n'
IMAGE = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url"}]}
BAD = [
    ("a", GOOD + '{"prompt": "cut sho', r"line 3: not JSON \(Unterminated string .* column 12"),
    ("a", GOOD + "[1]", "line 3: .*one JSON object, not a list"),
    ("a", GOOD + '{"q": "a"}', r"line 3: field 'prompt' is missing; the row has \['q'\]"),
    ("a", GOOD + '{"prompt": 7}', "line 3: field 'prompt' must be text or a list of messages"),
    ("a", GOOD + '{"prompt": [{"content": "a"}]}', r"line 3: field 'prompt\[0\]' must be a mes"),
    ("a", '{"prompt": [{"role": "user", "content": [1]}]}', r"line 1: field 'prompt\[0\].content"),
    ("a", GOOD + '{"prompt": "a", "agent": 3}', "line 3: field 'agent' must be a name"),
    ("a", GOOD.encode() + b'{"prompt": "\xe9"}', "line 3: not UTF-8"),
    ("a", GOOD + "[" * 100_000, "line 3: .*nested more than 64"),
    ("a", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: .*nested more than 64"),
    ("a.gz", gzip.compress(b" " * 2**25), "line 1: .*at most 16 MiB"),
    ("a.json.gz", gzip.compress(b'[{"prompt": "' + b"a" * 2**25), "row 1: .*at most 16 MiB"),
    ("a.json", '[{"prompt": "a"}, {"prompt": ', "row 2: not a JSON array"),
    ("a.json", "[" * 100_000, "row 1: .*nested too deeply"),
    ("a", json.dumps({"prompt": [IMAGE]}), r"line 1: field 'prompt\[0\].content' holds 'image_url"),
    ("a", '{"prompt": "<image>", "images": ["a.png"]}', "line 1: field 'images' holds media"),
    (
        "a.parquet",
        as_parquet([{"prompt": "a", "x": {"bytes": b"1"}}]),
        "row 1: field 'x' holds bin",
    ),
    ("a.csv", 'prompt\n"a\nb"\nc, d', "line 4: it has 2 cells and the header has 1"),
    ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3', "line 3: unexpected end of data"),
    ("a.csv", "prompt,x,x\na,b,c", "line 1: two columns are named 'x'"),
    ("a.csv", "question,answer\na,b", "line 1: no header has a column 'prompt'"),
    ("a.csv", "prompt,answer\n,b", "line 2: field 'prompt' must be text"),
    ("a.csv", "prompt\né".encode("utf-16"), "line 1: not UTF-8"),
    ("a", "\n", "has no rows"),
    ("a.gz", gzip.compress(LINES.encode())[:-9], "cannot be read"),
    ("a.zst", zstd.compress(LINES.encode())[:-9], "cannot be read"),
    ("a.parquet", "PAR1", "cannot be read as Parquet"),
    ("a.xlsx", "PK", "save it as"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_row_is_named_by_file_line_and_field(read, name, content, message):
    with pytest.raises(Refusal, match=f"^{name}[,:]? {message}"):
        read(name, content)


def test_rows_of_other_frameworks_work_unchanged(read):
    chat = [{"role": "user", "content": "q"}]
    verl = {"data_source": "gsm8k", "prompt": chat, "reward_model": {"ground_truth": "7"}}
    parts = [{"type": "input_text", "text": "q"}]
    request = {
        "input": [{"role": "developer", "content": "s"}, {"role": "user", "content": parts}],
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": True}],
    }
    gym = {"responses_create_params": request, "agent_ref": {"type": "x", "name": "math"}}
    first, second = read("a", "\n".join(map(json.dumps, [verl, gym])))
    assert (first.prompt, first.agent, json.loads(first.json)) == (chat, "gsm8k", verl)
    assert (second.agent, json.loads(second.json)) == ("math", gym)
    assert second.prompt == [{"role": "system", "content": "s"}, *chat]
    assert second.tools == [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    named = read("a", "\n".join(map(json.dumps, [verl, gym])), agent="given")
    assert [row.agent for row in named] == ["given", "math"]


def test_columns_and_templates_say_where_things_are(read):
    columns = {"prompt": "q.text", "answer": "gold", "agent": "topic"}
    (row,) = read("a", '{"q": {"text": "why"}, "gold": 7, "topic": "t"}', columns=columns)
    assert (row.prompt, row.agent, json.loads(row.json)["answer"]) == ("why", "t", 7)
    (row,) = read("a.csv", "Title\nA;b\n{b};007", template=r"{a} + {b} in \boxed{{}}")
    assert row.prompt == r"{b} + 007 in \boxed{}"
    with pytest.raises(Refusal, match="write a literal brace twice"):
        read("a", "{}", template=r"{a} in \boxed{}")


def test_a_hub_data_set_is_read_through_datasets(tmp_path, monkeypatch):
    """`datasets` takes a folder of the same name in place of the hub."""
    (folder := tmp_path / "org/sums").mkdir(parents=True)
    (folder / "train.parquet").write_bytes(as_parquet(ROWS[:1]))
    (folder / "test.parquet").write_bytes(as_parquet(ROWS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert [json.loads(text) for _, text in read_hub("org/sums", None, "test", None)] == ROWS
    with pytest.raises(Refusal, match=r"the hub does not give data set org/sums: .*split"):
        list(read_hub("org/sums", None, "other", None))
    with pytest.raises(Refusal, match="is also a folder where the server runs"):
        tables_of(job_with(data={"hub": "org/sums"}), folder)


def test_rows_are_not_held_as_python_objects(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "a" * 300}] * 30_000)
    tracemalloc.start()
    order = tables_of(job_with(), tmp_path).training
    assert order[29_999].row.prompt == "a" * 300
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 40 * len(order)
