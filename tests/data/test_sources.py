import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.config import Source
from llm_rl.data.arithmetic import arithmetic_rows
from llm_rl.data.order import PromptOrder, hold_out
from llm_rl.data.sources import read_rows
from llm_rl.records import Prompt


def read(name, **options):
    return read_rows(Source(name=str(name), **options), "data.train", "train")


def test_arithmetic_is_right_and_its_splits_share_no_problem_in_either_order():
    splits = []
    for split in ("train", "test"):
        rows = arithmetic_rows(split)
        assert rows == arithmetic_rows(split)
        assert len({row["prompt"] for row in rows}) == len(rows) > 250
        assert all(eval(row["prompt"][len("What is") : -1]) == int(row["answer"]) for row in rows)
        splits.append({frozenset(re.findall(r"\d+|[-+*]", row["prompt"])) for row in rows})
    assert not splits[0] & splits[1]


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.integers())),
    st.sampled_from(["\n", "\r\n", "\n \n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_json_lines_as_people_save_them(tmp_path_factory, rows, newline, encoding):
    path = tmp_path_factory.mktemp("rows") / "rows.JSONL"
    path.write_bytes(newline.join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))
    assert read(path) == rows


@pytest.mark.parametrize(
    ("content", "message"), [(b'{}\n\n{"a": }', "line 3, is not JSON"), (b"[1]", "line 1, must be"), (b"\xff", "UTF-8")]
)
def test_a_broken_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows.jsonl")


def test_a_dataset_repository_with_configs_and_splits(tmp_path):
    """A folder in the hub's layout takes the same route through `datasets` as a hub name."""
    files = "[{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs: [{{config_name: main, data_files: {files}}}]\n---\n")
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"question": name}))
    assert read(tmp_path, config="main") == [{"question": "a"}]
    assert read(tmp_path, config="main", split="test") == [{"question": "b"}]
    with pytest.raises(InputError, match=r"dev.*train"):
        read(tmp_path, split="dev")


@given(st.integers(1, 20), st.integers(0, 100), st.integers(0, 50))
def test_each_pass_has_every_prompt_once_from_wherever_it_is_resumed(size, seed, position):
    whole = PromptOrder(range(size), seed).take(0, 3 * size + 60)
    assert all(sorted(whole[start : start + size]) == list(range(size)) for start in (0, size, 2 * size))
    assert PromptOrder(range(size), seed).take(position, 10) == whole[position : position + 10]


def test_repeats_of_a_held_out_prompt_are_never_trained_on():
    train, held = hold_out([Prompt(str(number % 20), []) for number in range(100)], 0.25)
    assert (len(train), len(held)) == (75, 25)
    assert not {prompt.content for prompt in train} & {prompt.content for prompt in held}
