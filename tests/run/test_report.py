import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import isotrain
from isotrain.run.folder import RunFolder
from isotrain.tasks.speech.scoring import marked_errors
from tests.run.conftest import MARKUP, MARKUP_NAME
from tests.running import configure, lines, losses, train_until
from tests.tiny import make_rows

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
CHARTS = "[...document.querySelectorAll('.chart')]"


@pytest.fixture
def visit():
    """Opens a page in the system's Chromium. ISOTRAIN_SCREENSHOTS names a folder for pictures of it."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("ISOTRAIN_NEEDS_BROWSER") else pytest.skip)("Chromium isn't installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        errors, fetched = [], []

        def visit(path, name):
            page = browser.new_page()
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("request", lambda request: request.url.startswith("data:") or fetched.append(request.url))
            page.goto(Path(path).absolute().as_uri())
            assert fetched.pop() == page.url
            page.wait_for_function(f"() => {CHARTS}.every(chart => chart.querySelector('.trace'))")
            page.wait_for_function("() => [...document.querySelectorAll('audio, video')].every(m => m.readyState > 1)")
            for width in (1280, 380):
                page.set_viewport_size({"width": width, "height": 900})
                page.wait_for_function(f"() => document.documentElement.scrollWidth <= {width}")
                if folder := os.environ.get("ISOTRAIN_SCREENSHOTS"):
                    page.wait_for_timeout(500)
                    page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
            return page

        yield visit
        assert (errors, fetched) == ([], [])


@pytest.mark.parametrize("task", ["text", "speech", "video"])
def test_a_run_in_a_browser(task, visit, job_of):
    config = job_of(task)
    train_until(config, step=3)
    summary = isotrain.train(config)
    page = visit(Path(config.output, "report.html"), task)

    titles = page.locator("figcaption").all_inner_texts()
    assert {"Loss", "Learning rate", "Gradient norm", "Tokens a second", "Peak memory, GiB"} <= set(titles)
    raw, smoothed, validation = page.evaluate(f"{CHARTS}[0].data.map(trace => trace.y)")
    assert raw == losses(config.output) and smoothed[1] == pytest.approx((0.6 * raw[0] + raw[1]) / 1.6)
    assert validation == [line["val_loss"] for line in lines(config.output, "val_loss")]
    page.fill("#smoothing", "0")
    page.check("#log-scale")
    assert page.evaluate(f"[{CHARTS}[0].data[0].y, {CHARTS}[0].data.length, {CHARTS}[0].layout.yaxis.type]") == [
        raw,
        2,
        "log",
    ]
    marks = page.evaluate(f"{CHARTS}[0].layout.shapes.map(shape => [shape.x0, shape.line.dash])")
    assert marks == [[3, "dot"], [summary["best_step"], "dash"]]

    text = page.locator("body").inner_text()
    assert MARKUP in text and page.title().startswith(MARKUP_NAME) and page.locator("b, i, img").count() == 0
    assert all(each in text for each in ["Finished", "rows kept", "1 process", "activations", "transformers", "Step 2"])
    players = {"text": [], "speech": ["AUDIO"] * 2, "video": ["VIDEO"] * 4}[task]
    playing = "Promise.all([...document.querySelectorAll('audio, video')].map(m => m.play().then(() => m.tagName)))"
    page.locator("summary").click()  # a browser plays sound only after a gesture
    assert page.evaluate(playing) == players
    if task == "speech":
        assert f"{MARKUP_NAME}.media" in text and page.locator("del").count() >= 4
    if task == "text":
        assert f"{MARKUP_NAME}<i>" in page.locator("details").inner_text()


def test_long_runs_over_each_other(visit, tiny, tmp_path, call):
    for name, rate in [("slow", 1e-4), ("quick", 1e-2)]:
        isotrain.train(configure(tmp_path, tiny(), f"optimizer.lr={rate}", f"output={tmp_path / name}"))
    [line] = lines(tmp_path / "quick")
    with (tmp_path / "quick/metrics.jsonl").open("w") as file:
        for step in range(1, 100_001):
            print(json.dumps(line | {"step": step, "loss": {77_777: 9, 5: None}.get(step, step**-0.1)}), file=file)
        file.write('{"step": 100001, "lo')
    assert call("report", tmp_path / "slow", tmp_path / "quick", "--out", tmp_path / "both.html")[0] == 0
    assert (tmp_path / "both.html").stat().st_size < (tmp_path / "slow/report.html").stat().st_size + 500_000

    page = visit(tmp_path / "both.html", "overlay")
    page.fill("#smoothing", "0")
    slow, _, highest, mean = page.evaluate(f"{CHARTS}[0].data.map(trace => trace.y)")
    assert slow == losses(tmp_path / "slow") and max(highest) == 9 and len(mean) == 1000
    assert page.locator("#differences").inner_text().split() == ["slow", "quick", "optimizer.lr", "0.0001", "0.01"]


def test_the_opening_the_roles_and_the_ranking(visit, tiny, tmp_path, call):
    rows, summaries = [{"question": row["prompt"], "answer": row["completion"]} for row in make_rows(5)], {}
    for name, rate in [("slow", 1e-4), ("quick", 1e-2), ("still", 0)]:
        settings = f"optimizer.lr={rate}", f"output={tmp_path / name}", "eval={at_start: true, samples: 1}"
        summaries[name] = isotrain.train(configure(tmp_path, tiny(), *settings, rows=rows, validation=rows))
    page, summary = visit(tmp_path / "quick/report.html", "chat"), summaries["quick"]
    opening = page.locator(".overview").inner_text()
    assert all(
        each in opening for each in [Path(tiny()).name, "train.jsonl (5 examples)", summary["started"], "0:00:0"]
    )
    assert f"val_loss\t{summary['before']['val_loss']:.6g}\t{summary['best']['val_loss']:.6g}" in opening
    assert page.locator(".role").all_inner_texts() == ["User:", "Assistant:"]

    assert call("report", *(tmp_path / name for name in summaries), "--out", tmp_path / "all.html")[0] == 0
    page = visit(tmp_path / "all.html", "ranking")
    assert page.locator("#ranking .run").all_inner_texts() == ["quick", "slow", "still"]


def test_the_report_is_refreshed_at_each_evaluation_and_can_be_rebuilt(job_of, call, monkeypatch):
    config, pages, write = job_of("text"), [], RunFolder.write_report
    monkeypatch.setattr(
        RunFolder, "write_report", lambda self, page: (pages.append(b"".join(page).decode()), write(self, page))
    )
    isotrain.train(config)
    assert [("Step 2" in page, "Step 4" in page) for page in pages] == [(True, False), (True, True)]
    (report := Path(config.output, "report.html")).unlink()
    assert call("report", config.output)[0] == 0 and report.read_text() == pages[-1]
    status, _, errors = call("report", report.parent.parent)
    assert status == 2 and "not a run folder" in errors


def test_a_report_that_fails_costs_only_a_warning(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(RunFolder, "write_report", lambda *_: 1 / 0)
    assert isotrain.train(configure(tmp_path, tiny()))["status"] == "finished"
    said = capsys.readouterr().err
    assert said.count("report.html can't be written") == 1 and "The report is" not in said


def test_a_sample_names_no_file_outside_the_run(tmp_path):
    (tmp_path / "run/samples").mkdir(parents=True)
    (tmp_path / "private.png").write_bytes(b"")
    (tmp_path / "run/samples/step-00000001-link.png").symlink_to(tmp_path / "private.png")
    names = ["samples/step-00000001-link.png", "samples/../../private.png", str(tmp_path / "private.png")]
    assert [RunFolder(tmp_path / "run").attachment(name) for name in names] == [None] * 3


def test_errors_are_marked_as_they_are_scored():
    marked = marked_errors("The [cat] sat, on the mat.", "the bat sat on the mat {today}")
    assert marked == "the [-cat-] {+bat+} sat on the mat {+today+}"
    assert (marked_errors("a", ""), marked_errors("", "a")) == ("[-a-]", "{+a+}")
