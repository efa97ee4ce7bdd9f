import json

import pytest

from tests.launching import ROOT


def shared_rows(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip("the data is not beside the checkout")
    return [json.loads(line) for line in path.read_text().splitlines()]
