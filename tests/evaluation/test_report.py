from llm_rl.evaluation.report import Evaluation


def table_for(*names):
    row = {"data": "d", "problems": 10, "score": 0.5, "interval": [0.2, 0.8], "metric": "pass@1", "main_reward": "math"}
    row |= {"mean_length": 7, "truncated": 0, "failed": 0, "unscored": 0, "settings": {"samples": 1, "temperature": 0}}
    return str(Evaluation([row | {"target": name} for name in names], [], [])).splitlines()[1:]


def test_the_table_shows_names_as_plain_text_in_aligned_columns(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert table_for("[b]:cat:[/x]", "模型", "a\x1b[2J\nb") == [
        "  target        problems  pass@1    95% interval  tokens  cut off",
        "  [b]:cat:[/x]        10   50.0%  20.0% to 80.0%       7       0%",
        "  模型                10   50.0%  20.0% to 80.0%       7       0%",
        r"  a\x1b[2J\nb         10   50.0%  20.0% to 80.0%       7       0%",
    ]


def test_a_long_name_stays_whole_on_one_line_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    name = "a long name/" * 40
    _, line = table_for(name)
    assert line.startswith(f"  {name}  ")
