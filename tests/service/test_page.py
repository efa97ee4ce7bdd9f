"""The page in headless Chromium, and what it is given of a run."""

import json
import shutil

import pytest

from benchmarks.page import write_run
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.service.watching import MAX_POINTS, RunView
from tests.service.serving import ENDLESS, ROWS, SMALL, TOKEN
from tests.service.staging import HEALTHY, begin, evaluation_row, replies_with

HTML = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"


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


@pytest.mark.slow
def test_a_job_is_started_watched_overlaid_and_cancelled(service, page):
    write_run(service.folder / "runs" / "earlier", steps=5, replies=8, text=HTML)
    page.get_by_role("button", name="New job").click()
    page.get_by_label("Name").fill("from the page")
    page.get_by_label("Upload training data").set_input_files({"name": "a.jsonl", "mimeType": "", "buffer": ROWS})
    page.get_by_label("Reward").last.select_option(label="digits")
    page.get_by_label("Overrides").fill("run.stepz=1")
    page.get_by_role("button", name="Start").click()
    page.get_by_text("Did you mean run.steps?").wait_for()
    page.get_by_label("Overrides").fill("\n".join([*SMALL, *ENDLESS]))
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
    (job,) = service.jobs.list()
    for answer in ("dismiss", "accept"):
        assert service.job_folder(job).exists()
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        page.get_by_role("button", name="Delete").click()
    page.get_by_role("link", name="from the page").wait_for(state="detached")
    assert not service.job_folder(job).exists()

    page.get_by_role("link", name="runs/earlier").click()
    page.locator(".group summary", has_text="What is").first.click()
    assert page.locator(".group").first.locator(".marks .right").count() == 2
    assert HTML in page.locator(".reply pre").first.inner_text()
    assert page.locator(".reply img, .reply pre b").count() == 0
    page.get_by_label("Outcome").select_option("error")
    page.get_by_text("No group of this step").wait_for()


@pytest.mark.slow
def test_a_graded_run_has_a_verdict_and_no_right_or_wrong(service, page):
    begin(run := RunFolder(service.folder / "runs" / "graded"))
    run.append("metrics", {"step": 1, "pass_rate": None} | HEALTHY)
    run.write_rollouts("step-1", replies_with([0.1, 7, None]))
    run.rewrite("eval", [evaluation_row(run, step, [score, score + 1] * 9, False) for step, score in enumerate((3, 9))])
    begin(run, "data.system_prompt=<b>bold</b>", first_step=2)
    page.get_by_role("link", name="runs/graded").click()
    page.locator("#scores", has_text="better").wait_for()
    assert "<b>bold</b>" in page.locator("#scores").inner_text()
    chart = page.locator(".chart", has_text="Training-set mean reward")
    assert chart.locator("output").inner_text().startswith("9.5 (")
    assert "%" not in chart.inner_text()
    page.get_by_text("Main reward: quality. It is graded").wait_for()
    assert [mark.get_attribute("class") for mark in page.locator(".marks i").all()] == ["neutral"] * 2 + ["unscored"]
    assert "held-out" not in page.locator("#run").inner_text().lower()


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


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, None),
        ({"kl": None}, None),
        ({"flat_groups": 1, "pass_rate": 0}, "easier problems"),
        ({"flat_groups": 1, "pass_rate": 1}, "too easy"),
        ({"truncated": 0.8}, "sampling.max_new_tokens"),
        ({"entropy": 0.02}, "entropy_bonus"),
        ({"kl": 1.5}, "algorithm.kl.target"),
        ({"reward_errors": 0.3}, "rollout log"),
    ],
)
def test_an_unhealthy_run_is_told_what_to_change(change, advice):
    findings = list(diagnose([HEALTHY] * 15 + [HEALTHY | change] * 5))
    assert [advice in finding["advice"] for finding in findings] == ([True] if advice else [])
