import csv
import gzip
import io
import json
import re

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.data.arithmetic import arithmetic_rows
from tests.data.reading import from_source, pairs

PAIRS = [
    ("Add 1, 2; then stop", "025"),
    ('Say "half"\nof it', "1/2"),
    ("Caf\u00e9?", "1e3"),
    ("Who?", "Ann"),
    ("n", "7"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def spreadsheet(rows, header=("question", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([header, *rows])
    return text.getvalue()


def test_arithmetic_is_right_and_its_splits_share_no_problem_in_either_order():
    splits = []
    for split in ("train", "test"):
        rows = arithmetic_rows(split)
        assert rows == arithmetic_rows(split)
        assert len({row["prompt"] for row in rows}) == len(rows) > 250
        assert all(eval(row["prompt"][len("What is") : -1]) == int(row["answer"]) for row in rows)
        splits.append({frozenset(re.findall(r"\d+|[-+*]", row["prompt"])) for row in rows})
    assert not splits[0] & splits[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.JSONL", "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.jsonl", "\n".join(map(json.dumps, [*ROWS[:-1], {"Question": "n", "Answer": 7}]))),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.csv", spreadsheet(PAIRS)),
        ("a.csv", spreadsheet(PAIRS, delimiter=";")),
        ("a.csv", "sep=;\r\n" + spreadsheet(PAIRS, delimiter=";", quoting=csv.QUOTE_ALL)),
        ("a.tsv", spreadsheet(PAIRS, delimiter="\t", lineterminator="\n")),
        ("a.csv", spreadsheet(PAIRS, (" Question ", "ANSWER "))),
        ("a.csv", "Problems, week 3,\n,\n\n" + spreadsheet(PAIRS) + ",\n\n"),
        ("a.csv", "Question\n" + spreadsheet(PAIRS[:2]) + "\n" + spreadsheet(PAIRS[2:])),
        ("a.csv", spreadsheet([(i, *pair, "") for i, pair in enumerate(PAIRS)], ("", "question", "answer", ""))),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert pairs(from_source(tmp_path / name)) == PAIRS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12).map("q{}.".format)


@given(st.lists(st.tuples(cells, st.integers().map(str)), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_a_spreadsheet(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_bytes(spreadsheet(rows, delimiter=delimiter).encode())
    assert pairs(from_source(path)) == rows


def test_other_columns_of_a_spreadsheet_are_numbers_where_that_loses_nothing(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    (tmp_path / "a.csv").write_text(
        spreadsheet([(json.dumps(chat), 1, 0, "007", 0.5)], ("prompt", "answer", "n", "id", "w"))
    )
    (prompt,) = from_source(tmp_path / "a.csv")
    assert (prompt.content, prompt.columns["n"], prompt.columns["id"], prompt.columns["w"]) == (chat, 0, "007", 0.5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n\n{"a": }', "line 3, is not JSON"),
        ("a.jsonl", b"[1]", "line 1, must be"),
        ("a.jsonl", b"[" * 100_000, "line 1, is not JSON"),
        ("a.json", b"[1]", "one list of objects"),
        ("a.csv", "question,answer\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"question,answer\nAdd 1, 2,3\n", "line 2, has more cells"),
        ("a.csv", b'question,answer\na,1\n"open,2\nb,3\n', "line 3, has a stray or unclosed quote"),
        ("a.csv", b"question;answer\nHalf of 7?;3,5\n", "line 2: the comma in the answer '3,5'"),
        ("a.tsv", b"question\tanswer\nHow long?\t3,5 cm\n", "the comma in the answer"),
        ("a.csv", b"question,answer,\nWhat is 1,000 + 1,1001\n", "line 2, has more cells"),
        ("a.csv", b"question,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("a.csv", b"", "has no rows"),
        ("a.parquet", b"text", "Cannot load"),
        ("a.xlsx", b"PK", "Save it as an Excel workbook"),
        ("a.xls", b"PK", "Save it as a .jsonl"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0)[:10] + b"\xff" * 20, "damaged or cut off"),
        ("a.csv.gz", gzip.compress(b"question,answer", mtime=0)[:-9], "damaged or cut off"),
        ("a.json.gz", b"[]", "damaged or cut off"),
    ],
)
def test_a_broken_or_ambiguous_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        from_source(tmp_path / name)


def test_parquet_gzip_and_saved_datasets(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "both")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    for name in ("a.parquet", "one", "both", "a.jsonl.gz"):
        assert pairs(from_source(tmp_path / name)) == PAIRS
    dataset.select([1]).to_parquet(tmp_path / "a.parquet")
    assert pairs(from_source(tmp_path / "a.parquet")) == PAIRS[1:2]
    assert pairs(from_source({"name": tmp_path / "both", "split": "test"})) == PAIRS[:1]
    with pytest.raises(InputError, match="no split 'dev', only train, test"):
        from_source({"name": tmp_path / "both", "split": "dev"})


def test_a_dataset_repository_with_configs_and_splits(tmp_path):
    """A folder in the hub's layout takes the same route through `datasets` as a hub name."""
    files = "[{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs: [{{config_name: main, data_files: {files}}}]\n---\n")
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"question": name, "answer": 1}))
    assert pairs(from_source({"name": tmp_path, "config": "main"})) == [("a", "1")]
    assert pairs(from_source({"name": tmp_path, "config": "main", "split": "test"})) == [("b", "1")]
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "edited", "answer": 1}))
    assert pairs(from_source({"name": tmp_path, "config": "main"})) == [("edited", "1")]
    with pytest.raises(InputError, match=r"dev.*train"):
        from_source({"name": tmp_path, "split": "dev"})
