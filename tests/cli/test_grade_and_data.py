import json
import subprocess
import sys

import pytest

from llm_rl.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capfd.readouterr()
        code = main(arguments)
        out, err = capfd.readouterr()
        return code, [json.loads(line) for line in out.splitlines()], err

    return command


def test_grade_prints_a_verdict_for_every_row_in_order(run, tmp_path):
    (tmp_path / "a.csv").write_text("Completion,Answer,truncated\n\\boxed{25},025,\n7,8,\n,1,\n3,proof,\nso 4,4,True\n")
    code, rows, err = run("grade", "a.csv")
    assert code == 0
    assert [(row["reward"], row["extracted"]) for row in rows] == [
        (1, "25"),
        (0, "7"),
        (0, None),
        (None, "3"),
        (0, None),
    ]
    assert "1 of 5" in err
    assert run("grade", "a.csv", "--format", "tags")[1][0]["reason"] == "not in the tags format"


def test_grade_names_the_columns_that_it_needs(run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"reply": "1", "answer": "1"}')
    code, _, err = run("grade", "a.jsonl")
    assert code == 2
    assert "'completion' and 'answer'. Its columns are: reply, answer" in err


def test_grade_and_data_import_no_torch():
    row = json.dumps({"prompt": "q", "completion": r"\boxed{\sqrt{8}}", "answer": "2 sqrt(2)"})
    for command, expected in (("grade", '"reward": 1.0'), ("data", '"answer": "2 sqrt(2)"')):
        code = (
            f"import sys; from llm_rl.cli.main import main; main(['{command}', '-']); assert 'torch' not in sys.modules"
        )
        done = subprocess.run([sys.executable, "-c", code], input=row, text=True, capture_output=True, check=True)
        assert expected in done.stdout


def test_data_prints_rows_as_training_sees_them(run, tmp_path, llama):
    (tmp_path / "a.csv").write_text(f"question,answer\nshort,1\nunusable,\n{'long ' * 20},2\n")
    code, rows, err = run("data", "a.csv", "--limit", "1", "data.template=Solve: {prompt} ####")
    assert (code, rows) == (0, [{"prompt": "Solve: short ####", "answer": "1"}])
    assert "dropped 1 of 3 rows" in err
    _, rows, err = run("data", "a.csv", f"model.name={llama}", "data.max_prompt_tokens=40", "data.system_prompt=go")
    assert [[message["content"] for message in row["prompt"]] for row in rows] == [["go", "short"]]
    assert "over 40 tokens" in err
    assert len(run("data", "{name: arithmetic, split: test}")[1]) == 268


def test_data_without_answers(run, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nWrite a poem\n")
    assert run("data", "a.csv")[:2] == (0, [{"prompt": "Write a poem", "answer": None}])
