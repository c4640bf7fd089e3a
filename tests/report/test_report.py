"""The report, in Chromium."""

import csv
import shutil
from pathlib import Path

import pytest
import tiny
from playwright.sync_api import sync_playwright

import mpcache

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SCRIPT, FORMULA = "<script>document.title = 'ran'</script>", "=SUM(1)"


@pytest.fixture
def visit():
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: events.append(request.url.rpartition("/")[2]))

        def visit(report):
            """Each page must stand alone, draw all its pictures, and fit a phone as well as a desk."""
            events.clear()
            page.goto(Path(shutil.copy(report, "alone.html")).resolve().as_uri())
            assert events == ["alone.html"]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("script").count() == 0
            for width in (380, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield visit


def cache_of(rows):
    """Rows of file name, colour, label and split."""
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *((p, y, s) for p, _, y, s in rows)])
    for seed, (path, colour, _, _) in enumerate(rows):
        tiny.save(tiny.picture(seed, colour, (8, 8)), Path("images", path))
    return mpcache.extract("table.csv", "c.h5", root="images", **tiny.OPTIONS | {"img_size": 32})["cache"]


def test_two_classes_with_names_that_could_act(visit):
    splits = ["train"] * 6 + ["val", "test"] * 3
    rows = [
        (f"{colour}{n}.png", colour, label, split)
        for colour, label in (("red", SCRIPT), ("blue", FORMULA))
        for n, split in enumerate(splits)
    ]
    wrong = '"><img src=x onerror=alert(1)>.png'
    cache = cache_of([*rows, (wrong, "red", FORMULA, "test"), ("unlabelled.png", "red", "", "test")])
    result = mpcache.compare(cache, "=out", epochs=2)
    page = visit(result["report"])
    assert page.locator("#results tr").count() == 6
    assert page.locator("#results .best td").first.inner_text() == result["best"]["head"]
    charts = {image.get_attribute("alt") for image in page.locator(".columns img").all()}
    assert charts == {
        "Accuracy against seconds",
        "Learning curves",
        "Reliability",
        "Accuracy against the share answered",
    }
    assert "AUROC" in page.inner_text("#metrics")
    assert "unlabelled.png" in page.inner_text("#warnings")
    assert page.locator("#classes td").all_inner_texts() == [
        *(FORMULA, "4\nfew", "100.0%\n44 to 100", "75.0%\n30 to 95", "85.7%"),
        *(SCRIPT, "3\nfew", "75.0%\n30 to 95", "100.0%\n44 to 100", "85.7%"),
    ]
    assert page.locator("#pairs td").all_inner_texts() == [FORMULA, SCRIPT, "1", "25%"]
    assert page.locator("#mistakes .path").all_inner_texts() == [wrong]
    assert page.locator("#mistakes img").count() == 1
    for name, column in (("classes.csv", "class"), ("results.csv", "run")):
        with open(f"=out/{name}", newline="") as file:
            assert next(csv.DictReader(file))[column].startswith("'=")

    shutil.rmtree("images")
    page = visit(mpcache.probe(cache, head="linear")["report"])
    assert (page.locator("#mistakes img").count(), page.locator("#mistakes .absent").count()) == (0, 1)


def test_a_thousand_classes(visit):
    splits = ("train", "test")
    cache = cache_of(
        [(f"{s}/{n}.png", "red", f"a_long_name_{n}" * 4, s) for n in range(1000) for s in splits]
    )
    report = mpcache.probe(cache, head="knn")["report"]
    page = visit(report)
    assert Path(report).stat().st_size < 1e6
    assert page.evaluate("document.body.scrollHeight") < 5000
    assert page.locator("#classes tr:visible").count() == 13
    page.click("#classes summary")
    assert page.locator("#classes tr:visible").count() == 1002


def test_the_pages_of_a_series_and_of_recall(visit):
    splits = ["train"] * 3 + ["val", "test"] * 2
    colours = (("red", SCRIPT), ("blue", FORMULA))
    cache = cache_of([(f"{c}{n}.png", c, y, split) for c, y in colours for n, split in enumerate(splits)])
    page = visit(mpcache.probe(cache, head="knn", shots=[1, 4], seed=0)["report"])
    assert (page.locator("#results tr").count(), page.locator("img").count()) == (3, 1)
    assert SCRIPT in page.inner_text("#warnings")
    page = visit(mpcache.recall(cache)["report"])
    assert page.locator("img").count() == 2
    assert SCRIPT in page.inner_text("#legend")


def test_only_the_report_shows_images_and_no_samples_leaves_them_out(digits, cli):
    command = ["probe", digits, "--head", "linear", "-o"]
    cli(*command, "with")
    assert "image/jpeg" in Path("with/report.html").read_text()
    cli(*command, "run", "--no-samples")
    cli("compare", digits, "-o", "all", "--heads", "knn", "--no-samples")
    for folder in ("run", "all"):
        assert "image/jpeg" not in Path(folder, "report.html").read_text()


def test_labelling_from_the_first_key_to_extract():
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    names = [f"{number}.png" for number in range(9)] + ["=1.png", '<img src=x> "é".png', "<!--.png"]
    for seed, name in enumerate(names):
        tiny.save(tiny.picture(seed, list(tiny.COLOURS)[seed % 3]), Path("inbox", name))
    mpcache.extract("inbox", "c.zarr", unlabelled=True, **tiny.OPTIONS)
    given = {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        events = []
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.on("request", lambda request: request.url.endswith("report.html") or events.append(request.url))

        def note(label):
            given[page.inner_text(".current .path")] = label

        def save_and_extract():
            with page.expect_download() as download:
                page.click("#save")
            download.value.save_as("downloads/labels.csv")
            mpcache.extract("downloads/labels.csv", "c.zarr")
            assert {
                path: label for path, label in tiny.column(Path("c.zarr"), "label").items() if label
            } == given

        page.goto(Path(mpcache.suggest("c.zarr", n=12)["report"]).resolve().as_uri())
        for name in (SCRIPT, FORMULA, 'say "hi", 1'):
            note(name)
            page.keyboard.type(f"/{name}\n")
        note(FORMULA)
        page.keyboard.press("2")
        page.reload()
        assert page.inner_text("#count") == "4 of 12 labelled"
        for name in ("=1.png", '<img src=x> "é".png'):
            page.get_by_text(name, exact=True).click()
            note(SCRIPT)
            page.locator("#classes button").first.click()
        page.locator(".card:not(.done)").first.click()
        for key in ("3", "ArrowLeft", "Backspace", "Enter"):
            page.keyboard.press(key)
        save_and_extract()

        result = mpcache.suggest("c.zarr", n=3)
        page.goto(Path(result["report"]).resolve().as_uri())
        note(page.inner_text("h2").removeprefix("Suggested: "))
        page.keyboard.press("Enter")
        save_and_extract()
        assert page.title() != "ran"
        assert events == []
