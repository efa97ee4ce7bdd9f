"""Which tests are skipped, and in what order they run. The shared fixtures are in fixtures.py."""

import gc
import importlib.util

import pytest

EXTRAS = ("vllm", "deepspeed", "trl")
# These files take longest. They start first, so that no worker is left alone with one at the end.
LONGEST_FIRST = (
    "tests/distributed/test_ranks.py",
    "tests/learner/test_zero.py",
    "tests/sampling/",
    "tests/service/",
    "tests/training/",
    "tests/learner/",
    "tests/evaluation/",
)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure, unless it needs a GPU")


def pytest_collection_modifyitems(items):
    def place(item):
        return next(place for place, start in enumerate((*LONGEST_FIRST, "")) if item.nodeid.startswith(start))

    items.sort(key=place)


def pytest_collection_finish():
    gc.freeze()  # otherwise every full garbage collection walks all of torch and transformers


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    for extra in EXTRAS:
        if item.get_closest_marker(extra) and importlib.util.find_spec(extra) is None:
            pytest.skip(f"{extra} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[2]}"
    return report
