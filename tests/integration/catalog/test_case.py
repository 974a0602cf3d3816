"""The page and the cards of a catalog that the pipeline wrote, with two texts and every kind of outcome."""

import math
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from support.project import QuickProject, small_config
from support.showcase import PHONE, table_row

pytestmark = pytest.mark.slow

WIN, TIE, LOSS = "tuned-Q4_K_M", "tuned-Q3_K_M", "spoiled"
NO_DIFFERENCE = "no measurable difference"


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama, pytestconfig):
    variants = [
        {"method": "stock", "type": ["Q8_0", "Q6_K", "Q4_K_M", "Q3_K_M", "Q2_K"]},
        {"method": "tuned", "match": ["Q4_K_M", "Q3_K_M"]},
        {"method": "tuned", "match": "Q6_K", "keep": {"ffn_down": "Q3_K"}, "name": LOSS},
    ]
    config = small_config(llama, variants, engine={"path": pytestconfig.getoption("engine")})
    config["models"] = [{"source": str(llama), "name": "tiny"}]
    for name in ("docs", "code"):
        config["corpora"][name] = {"sources": [{"builtin": name, "split": "test"}], "samples": 12, "length": 64}
    config["evaluate"]["divergence"] = ["docs", "code"]
    project = QuickProject(tmp_path_factory.mktemp("case"), config)
    project.run()

    # The rival is one of the tuned files, which makes a sure tie. The gate lies just below the worst file.
    shutil.copy(project.folder / project.rows[TIE]["path"], project.folder / "theirs.gguf")
    variants = config["variants"]
    variants.append({"method": "existing", "source": "theirs.gguf", "name": "theirs"})
    variants.append({"method": "tuned", "size": "10kB", "name": "too-small"})
    config["gates"] = {"max_kld": 0.99 * max(found["kld"] for found in project.rows["Q2_K"]["divergence"].values())}
    config["publish"] = {"owner": "me", "share": ["calibration", "docs", "code"]}
    project.run(status=1)
    shutil.copy(project.folder / "results/catalog/index.html", project.folder / "with-failure.html")
    variants.pop()  # A release waits for every row.
    project.run()
    verdicts = [project.rows[name]["against_stock"]["verdict"] for name in (WIN, TIE, LOSS)]
    assert verdicts == ["better", "same", "worse"]
    return project


def test_the_page_claims_no_more_than_the_intervals_show(made, open_page):
    page, found = open_page(made.folder / "with-failure.html"), made.rows[WIN]["against_stock"]
    tie, win, loss = (page.locator("#saving-list li", has_text=name) for name in (TIE, WIN, LOSS))
    expect(win.locator("strong").first).to_have_text(f"{1 - found['kld_ratio']:.0%} less KLD")
    expect(win).to_contain_text("({:.2f} to {:.2f})".format(*found["kld_ratio_interval"]))
    expect(win).to_contain_text("of the size against theirs")
    expect(win).to_contain_text("neither wins")
    expect(tie.locator("strong")).to_have_text([NO_DIFFERENCE.capitalize() + " in KLD"])
    expect(loss.locator("strong").first).to_contain_text("more KLD")
    expect(table_row(page, TIE)).to_contain_text(NO_DIFFERENCE)
    for name in (TIE, "theirs"):
        expect(table_row(page, name)).not_to_contain_text("dominated")
    expect(table_row(page, LOSS)).to_contain_text("dominated")
    smallest = made.catalog["models"][0]["smallest_passing"]
    expect(table_row(page, smallest)).to_contain_text("smallest to pass the gates")

    tokens = [own["tokens"] for own in made.rows[WIN]["divergence"].values()]
    expect(page.locator("#case-note")).to_contain_text(f"{sum(tokens):,} scored tokens")
    expect(page.locator("#texts")).to_contain_text("code of Python's standard library")
    loss.get_by_role("button", name="by text").click()
    ratios = [f"{own['kld_ratio']:.2f} (" for own in made.rows[LOSS]["against_stock"]["by_corpus"].values()]
    expect(page.locator(".ratios").first.locator("li:not(.overall) .figure")).to_contain_text(ratios)


@pytest.mark.parametrize("text", ["*", "docs", "code"])
def test_the_charts_line_is_the_one_that_the_ratio_uses(made, open_page, text):
    page = open_page(made.folder / "with-failure.html", f"#text={text}")
    heights = page.locator("#quality-chart").evaluate(
        """(chart, names) => {
            const line = chart.querySelector(".baseline").getAttribute("d").slice(1).split("L");
            const corners = line.map((corner) => corner.split(" ").map(Number));
            return names.map((name) => {
                const point = [...chart.querySelectorAll(".point")].find((p) => p.textContent.startsWith(`${name}:`));
                const [x, y] = ["cx", "cy"].map((key) => Number(point.getAttribute(key)));
                const after = Math.max(1, corners.findIndex(([at]) => at >= x));
                const [[x0, y0], [x1, y1]] = corners.slice(after - 1);
                return [y, y0 + ((y1 - y0) * (x - x0)) / (x1 - x0)];
            });
        }""",
        [WIN, LOSS],
    )
    found = [made.rows[name]["against_stock"] for name in (WIN, LOSS)]
    logs = [math.log(each["by_corpus"].get(text, each)["kld_ratio"]) for each in found]
    (win, win_line), (loss, loss_line) = heights
    assert (win - win_line) / (loss - loss_line) == pytest.approx(logs[0] / logs[1], rel=1e-3)


def test_a_phone_shows_what_matters_without_scrolling_sideways(made, open_page):
    page = open_page(made.folder / "with-failure.html", viewport=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    cells = [table_row(page, "Q2_K").get_by_text("rejected", exact=True), table_row(page, WIN).locator(".kld")]
    for cell in (*cells, table_row(page, "too-small").get_by_text("failed", exact=True)):
        assert cell.bounding_box()["x"] + cell.bounding_box()["width"] <= PHONE["width"]
    expect(page.locator("section:has(#variants) .scroll-hint")).to_be_visible()
    assert {WIN, TIE, LOSS} <= set(page.locator("#quality-chart .label").all_text_contents())

    page.get_by_role("region", name="All variants").evaluate("(box) => { box.scrollLeft = 110; }")
    size = page.locator("#variants th.size button")
    size.focus()
    first = page.locator("#variants th.name").bounding_box()
    assert size.bounding_box()["x"] >= first["x"] + first["width"]


def test_the_card_gives_intervals_texts_rivals_and_its_losses(made):
    folder = made.folder / "results/release/tiny-tuned-GGUF"
    opening, _, rest = (folder / "README.md").read_text().replace("\\", "").partition("## Files")
    results = {line.split("|")[1].strip(): line for line in opening.splitlines() if line.startswith("| ")}
    assert "less KLD" in results[WIN] and NO_DIFFERENCE in results[TIE] and "more KLD" in results[LOSS]
    assert "95% interval" in opening and "Against theirs, " in opening and {"docs", "code"} <= results.keys()
    assert "scored tokens in" in opening and "documentation of Python's standard library" in opening
    assert f"passes the catalog's quality gates is [{TIE}]" in rest  # The rival is as small, but is not published.
    names = [each.text for each in ElementTree.parse(folder / "quality.svg").findall("{*}text")]
    assert {WIN, TIE, LOSS, "theirs", "Q2_K (rejected)"} <= set(names)
