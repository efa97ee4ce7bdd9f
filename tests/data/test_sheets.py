import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from tests.data.reading import from_source, pairs
from tests.data.workbooks import DATE, PERCENT, TIME, Cell, write_workbook

HEADER = ["Question", "Answer"]


def test_a_workbooks_cells_keep_their_values(tmp_path, caplog):
    kept = [(47, "47"), ("025", "025"), (0.1 + 0.2, "0.3"), (1 / 3, "1/3"), (1e-7, "0.0000001"), (1e21, f"{10**21}")]
    kept += [(Cell(0.35, PERCENT), "0.35"), (Cell(6, formula="2*3"), "6")]
    lost = [Cell(45000, DATE), Cell(0.0625, TIME), Cell("#DIV/0!", is_error=True), Cell(None, formula="2*3")]
    rows = [[None, "Q?", cell] for cell in [*(cell for cell, _ in kept), *lost]]
    rows += [[None, Cell("#REF!", is_error=True), 1], [], [None, "Total", Cell(9, formula="SUM(C4:C9)")]]
    path = write_workbook(tmp_path / "a.xlsx", {"Week 3": [["Problems of week 3"], [], [None, *HEADER], *rows]})
    problems = from_source(path)
    problems.report()
    assert [prompt.answer for prompt in problems] == [answer for _, answer in kept]
    assert all(words in caplog.text for words in ("rows 9, 10, 11, 12", "as the prompt: row 13", "totals: row 14"))


def test_a_merged_passage_belongs_to_each_of_its_questions(tmp_path):
    rows = [["Passage", *HEADER], ["P.", "Q?", 1], [None, "R?", 2], [None, "S?", 3]]
    path = write_workbook(tmp_path / "a.xlsx", {"a": rows}, merged=["A2:A3"])
    assert [prompt.content for prompt in from_source(path)] == ["P.\n\nQ?", "P.\n\nR?", "S?"]


def test_the_sheet_is_found_or_asked_for(tmp_path, caplog):
    path, first, second = tmp_path / "a.xlsx", [HEADER, ["Q?", 1]], [HEADER, ["R?", 2]]
    write_workbook(path, {"Notes": [["Read me"]], "Old": second, "Empty": [], "New": first}, hidden=["Old"])
    assert pairs(from_source(path)) == [("Q?", "1")]
    assert "read the sheet 'New', and not: Notes" in caplog.text
    assert pairs(from_source(write_workbook(path, {"Test": first, "Train": second}))) == [("R?", "2")]
    write_workbook(path, {"Easy": first, "Hard": second})
    with pytest.raises(InputError, match=r"several sheets.*Easy, Hard.*split"):
        from_source(path)
    assert pairs(from_source({"name": path, "split": "Hard"})) == [("R?", "2")]
    with pytest.raises(InputError, match="no sheet 'Hardest'"):
        from_source({"name": path, "split": "Hardest"})


@given(st.lists(st.decimals(-(10**6), 10**6, places=4).map(lambda n: format(n.normalize() + 0, "f")), min_size=1))
def test_a_number_reads_as_it_was_typed(tmp_path_factory, numbers):
    path = tmp_path_factory.mktemp("book") / "a.xlsx"
    write_workbook(path, {"a": [HEADER, *(["Q?", float(number)] for number in numbers)]})
    assert [prompt.answer for prompt in from_source(path)] == numbers


@pytest.mark.parametrize("last", [",Total,8", ",Grand total:,8", "TOTAL,2,8", ",Average,4", ",Total (2 rows),8"])
def test_a_row_of_totals_is_dropped(tmp_path, last):
    (tmp_path / "a.csv").write_text(f"id,question,answer\n1,Total of 1 and 2?,3\nTotal,Add 2 and 3,5\n{last}\n")
    assert [answer for _, answer in pairs(from_source(tmp_path / "a.csv"))] == ["3", "5"]


@pytest.mark.parametrize("text", ["What is 2 + 6?,8\nWhat is 3 * 3?,9", "2+2,4\n3+3,6", "Which is odd?,2,2,3,C"])
def test_a_file_without_a_header_is_asked_for_one(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="no header row"):
        from_source(tmp_path / "a.csv")


def test_a_column_without_a_header_is_named_and_a_lost_backslash_is_not_trimmed(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question,,answer\nQ?,hint,\frac{3}{4}\n")
    assert pairs(from_source(tmp_path / "a.csv")) == [("Q?", r"\frac{3}{4}")]
    assert "without a header: number 2" in caplog.text


def test_a_terse_problem_is_not_taken_for_totals(tmp_path):
    (tmp_path / "a.csv").write_text('question,answer\n"Mean 2,4,6",4\nSum 1..3,6\n"Total: 1,234.5",10\n')
    assert pairs(from_source(tmp_path / "a.csv")) == [("Mean 2,4,6", "4"), ("Sum 1..3", "6")]
