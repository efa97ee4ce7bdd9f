"""The page in headless Chromium, and what it is given of a run."""

import json
import shutil

import pytest

from benchmarks.page import write_run
from llm_rl.runs.diagnosis import diagnose
from llm_rl.service.watching import MAX_POINTS, RunView, groups_of
from tests.service.serving import ROWS, SMALL, TOKEN

HTML = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"
HEALTHY = {"reward": 0.4, "flat_groups": 0.3, "truncated": 0.1, "entropy": 1.0, "kl": 0.05, "reward_errors": 0}


@pytest.fixture
def page(service):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        page, faults = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(service.url) or faults.append(request.url))
        page.set_default_timeout(60_000)
        page.goto(service.url)
        page.fill("#token", TOKEN)
        page.get_by_role("button", name="Sign in").click()
        yield page
        assert faults == []


def test_a_job_is_started_watched_overlaid_and_cancelled(service, page):
    write_run(service.folder / "runs" / "earlier", steps=5, replies=8, text=HTML)
    page.get_by_role("button", name="New job").click()
    page.get_by_label("Name").fill("from the page")
    page.get_by_label("Upload training data").set_input_files({"name": "a.jsonl", "mimeType": "", "buffer": ROWS})
    page.get_by_label("Reward").last.select_option(label="digits")
    page.get_by_label("Overrides").fill("run.stepz=1")
    page.get_by_role("button", name="Start").click()
    page.get_by_text("Did you mean run.steps?").wait_for()
    page.get_by_label("Overrides").fill("\n".join([*SMALL, "run.steps=100000", "optimizer.lr=1e-3"]))
    page.get_by_role("button", name="Start").click()
    page.get_by_role("heading", name="from the page").wait_for()

    curves = page.locator("svg[aria-label=Reward] polyline")
    points = curves.get_attribute("points")
    page.locator(f"svg[aria-label=Reward] polyline:not([points='{points}'])").wait_for()
    assert len(curves.get_attribute("points").split()) > len(points.split())

    page.get_by_label("Follow").uncheck()
    page.locator(".group summary").first.click()
    assert page.locator(".prompt").inner_text().startswith("<b>item</b>")
    assert page.locator(".reply", has_text="advantage").count() == 4
    page.get_by_label("Overlay runs/earlier").click()
    curves.nth(1).wait_for(state="attached")

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    page.locator("#facts", has_text="cancelled").wait_for()

    page.get_by_role("link", name="runs/earlier").click()
    page.locator(".group summary", has_text="What is").first.click()
    assert HTML in page.locator(".reply pre").first.inner_text()
    assert page.locator(".reply img, .reply pre b").count() == 0
    page.get_by_label("Outcome").select_option("error")
    page.get_by_text("No group of this step").wait_for()


def test_a_view_follows_a_log_that_grows_is_cut_short_and_starts_again(tmp_path):
    def shown(text, mode):
        with (tmp_path / "metrics.jsonl").open(mode) as log:
            log.write(text)
        return json.loads(view.summary())["curves"]["reward"]

    def lines(*rewards, first=1):
        return "".join(json.dumps({"step": step, "reward": r}) + "\n" for step, r in enumerate(rewards, first))

    view = RunView(tmp_path)
    assert json.loads(view.summary())["step"] == 0
    assert shown(lines(1, None, 3)[:-4], "w") == [1, None]
    assert shown(lines(1, None, 3)[-4:] + "damaged\n" + lines(4, first=4), "a") == [1, None, 3, 4]
    assert shown(lines(1, 7, 7, 7, 7, 7), "w") == [1, 7, 7, 7, 7, 7]
    assert shown(lines(*[0, 1] * MAX_POINTS), "w") == [0.5] * MAX_POINTS


def test_groups_are_filtered_by_outcome(tmp_path):
    shared = {"prompt": "p", "answer": "1", "source": "s", "truncated": False}
    rewards = [(1, 0.9), (0, 0), (1, 0), (None, None)]
    rows = [shared | {"group": n, "reward": r} for n, group in enumerate(rewards) for r in group]
    rows[-1] |= {"error": "failed"}
    (tmp_path / "step-1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = {"any": [0, 1, 2, 3], "mixed": [0, 2], "right": [0], "wrong": [1], "error": [3], "truncated": []}
    assert {o: [group["group"] for group in groups_of(tmp_path / "step-1.jsonl", o)] for o in expected} == expected


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, None),
        ({"kl": None}, None),
        ({"flat_groups": 1, "reward": 0}, "easier problems"),
        ({"flat_groups": 1, "reward": 1}, "too easy"),
        ({"truncated": 0.8}, "sampling.max_new_tokens"),
        ({"entropy": 0.02}, "entropy_bonus"),
        ({"kl": 1.5}, "algorithm.kl.target"),
        ({"reward_errors": 0.3}, "Reward failed"),
    ],
)
def test_an_unhealthy_run_is_told_what_to_change(change, advice):
    findings = list(diagnose([HEALTHY] * 15 + [HEALTHY | change] * 5))
    assert [advice in finding["advice"] for finding in findings] == ([True] if advice else [])
