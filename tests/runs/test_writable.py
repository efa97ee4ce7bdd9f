import pytest

from llm_rl.errors import InputError
from llm_rl.runs.writable import check_writable


def test_a_path_that_can_be_created_passes_and_is_not_created(tmp_path):
    check_writable(tmp_path / "new" / "run", "Fix it.")
    check_writable(tmp_path / "new" / "report.json", "Fix it.", is_file=True)
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_folder_but_can_be_replaced(tmp_path):
    (taken := tmp_path / "taken").touch()
    check_writable(taken, "Fix it.", is_file=True)
    for path, is_file in ((taken, False), (taken / "run", False), (taken / "report.json", True)):
        with pytest.raises(InputError, match=rf"Cannot write to .*{path.name}: Not a directory\. Fix it\."):
            check_writable(path, "Fix it.", is_file=is_file)
