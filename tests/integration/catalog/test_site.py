"""The catalog's page in Chromium, with no network."""

import csv
import io
import itertools
import random
import shlex
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from quantmill.catalog import fits, markdown, site, spreadsheet
from quantmill.config import hardware, models
from quantmill.evaluate.tasks.entries import task_entry
from quantmill.fit import advice, anatomy, memory
from quantmill.fit.setup import CACHES, Setup
from quantmill.records.accuracy import ChatResult, Sample
from quantmill.records.catalog import Catalog, Entry, ModelEntry
from quantmill.records.lock import Shape
from quantmill.records.results import Divergence, Hardware, Speed
from quantmill.runtimes.llamacpp import sparse
from support.architectures import CONFIGS, QWEN_30B, QWEN_72B
from support.items import result

TABLE = hardware.table()
HOSTILE = "=1+1 </script><img src=x onerror=alert(1)> `id` $(id) 'a' [b](c) | d"
MODELS = {
    "experts": QWEN_30B,
    "dense": QWEN_72B,
    "window": CONFIGS["gemma4_text/shared"],
    "hybrid": CONFIGS["qwen3_next"],
}
KLDS = {"Q8_0": 0.002, "Q4_1": 0.05, "Q4_K_M": 0.03, "Q2_K": 0.3}


@pytest.fixture(scope="module")
def published(sizer, outline_of, engine, tmp_path_factory):
    """Large models with true sizes and made-up measurements, and a failed row."""
    entries, offers = [], {}
    card = Hardware(cpu=HOSTILE, threads=1, gpus=["NVIDIA GeForce RTX 4090"], offload=None)
    rates = {"prefill_tps": 2222.0, "prefill_stdev_tps": 9.0, "decode_tps": 123.4, "decode_stdev_tps": 1.0}
    timed = Speed(depth=4096, prompt=512, generate=128, repetitions=5, hardware=card, engine=engine.info, **rates)
    for name, config in MODELS.items():
        outline, candidates = outline_of(config), {}
        recipes = sparse.recipes(sizer.engine, outline, KLDS, imatrix=True)
        for kind, kld in KLDS.items():
            runs, sizes = [timed] * (kind == "Q4_K_M"), anatomy.gguf_sizes(outline, recipes[kind])
            candidates[kind] = advice.Candidate(
                kind, f"results/{HOSTILE}-{kind}.gguf", sizes, advice.timings(runs, TABLE)
            )
            scores = {"kld": kld, "kld_stderr": kld / 20, "kld_p99": 1.0, "top1": 0.9, "perplexity": 9.0, "tokens": 99}
            entry = Entry(
                **{"model": name, "name": kind, "method": "stock", "type": kind, "calibration": "mine", "status": "ok"},
                **{"error": None, "flags": [], "speed": runs, "path": candidates[kind].path, "bytes": sizes.file_bytes},
                **{"bpw": 8 * sizes.file_bytes / outline.parameters, "sha256": "ab" * 32, "engine": engine.info},
                divergence={"heldout": Divergence(corpus_sha256="", engine=engine.info, **scores)},
                tasks={"quiz": task_entry(result([1, 1, 1, 0]), result([1] * 4), [], "")},
                chat=ChatResult(has_template=True, samples=[Sample(prompt="Why?", answer=HOSTILE, stopped=True)]),
            )
            entries.append(entry)
        offers[name] = fits.Offer(outline, anatomy.anatomy(outline), candidates, recipes, sorted(KLDS, key=KLDS.get))
    unmade = {"path": None, "bytes": None, "bpw": None, "divergence": {}}
    entries.append(entry.model_copy(update={"name": "broken", "status": "failed", "error": HOSTILE, **unmade}))
    shape = Shape(architecture="", layers=None, hidden_size=None, vocab_size=None, context=None)
    same = {"source": HOSTILE, "commit": "c0ffee", "shape": shape, "parameters": None, "parity": None, "corpora": {}}
    catalog = Catalog(
        quantmill="0", models=[ModelEntry(name=name, **same) for name in MODELS], variants=entries, warnings=[HOSTILE]
    )
    folder = tmp_path_factory.mktemp("my site")
    (folder / "index.html").write_text(site.render(catalog, offers, models.Catalog(), []))
    (folder / "plotly.min.js").write_text(site.chart_library())
    return (folder / "index.html").as_uri(), catalog, offers


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, published):
    """Every visit also proves that the page asks for nothing remote, and that no script fails or opens a dialog."""
    troubles, contexts = [], []

    def visit(link="", **options):
        contexts.append(browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.goto(published[0] + link)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not troubles


def test_the_top_recommends_the_best_file_that_fits_with_a_command_to_copy(visit, published):
    page = visit()
    expect(page.locator("#pick")).to_contain_text("Q4_K_M")
    expect(page.locator("#reason")).to_contain_text("The next better one, Q8_0, needs more memory")
    page.get_by_label("GPU").first.select_option("H100 SXM 80GB")
    expect(page.locator("#pick")).to_contain_text("Q8_0")
    page.get_by_role("button", name="Copy", exact=True).first.click()
    words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert words[:5] == ["llama-server", "-m", published[2]["experts"].candidates["Q8_0"].path, "-c", "8192"]
    page.locator("#gpu").select_option("RTX 4060 8GB")
    expect(page.locator("#reason")).to_contain_text("Nothing fits")
    expect(page.locator("#command")).to_contain_text("--n-cpu-moe")


def test_task_scores_and_sample_answers_are_shown(visit):
    page = visit()
    expect(page.locator(".accuracy:visible tbody tr").first).to_contain_text("75.0%")
    expect(page.locator(".accuracy:visible tbody tr").first).to_contain_text("no measurable difference")
    expect(page.locator("#samples dd")).to_have_text(HOSTILE)


def test_a_measurement_and_an_estimate_look_different(visit):
    page = visit()
    expect(page.locator("#pick-figures .measured")).to_have_count(0)
    expect(page.locator("#pick-figures .estimate").last).to_contain_text("~")
    page.locator("#context").select_option("4096")
    expect(page.locator("#pick-figures .measured")).to_have_text("123.4 t/s, measured")
    traces = page.evaluate("document.getElementById('speed-chart').data.filter((trace) => trace.name === 'Q4_K_M')")
    assert [(trace["mode"], trace["line"].get("dash")) for trace in traces] == [
        ("lines+markers", None),
        ("lines", "dash"),
    ]


def test_the_calculator_has_the_figures_of_the_python_model(visit, published):
    page, draw, verdicts = visit(), random.Random(0), set()
    machines = [
        "4090",
        "3060",
        "5090 + 4090",
        "4x A100 80GB",
        "3x 3090",
        "M2 Max 32GB",
        "M3 Ultra",
        "7900 XTX",
        "CPU",
        "DGX Spark",
    ]
    for name, names, _ in itertools.product(MODELS, machines, range(6)):
        engine, offer, kind = draw.choice(["llama.cpp"] * 3 + ["vllm"]), published[2][name], draw.choice(list(KLDS))
        context, cache = (
            draw.choice([1000, 4096, 50_000, 262144]),
            draw.choice(["f16", draw.choice(list(CACHES[engine]))]),
        )
        offload = draw.choice([None, None, None, 0, 7, 40]), draw.choice([0, 0, 0, 5])
        setup = Setup(hardware.resolve(names, TABLE), context, draw.choice([1, 1, 4]), cache, engine, *offload)
        asked = {"devices": [device.name for device in setup.devices], "context": context, "sequences": setup.sequences}
        asked |= {"cache": cache, "engine": engine, "gpuLayers": offload[0], "cpuExperts": offload[1]}
        found = page.evaluate(
            """([name, kind, asked]) => {
                const { anatomy, variants } = DATA.models.find((model) => model.name === name);
                const setup = { ...asked, devices: asked.devices.map(State.device) };
                const variant = variants.find((v) => v.name === kind);
                return !Model.problem(anatomy, setup) && {
                    ...Model.assess(anatomy, variant, setup),
                    longest: Model.longestContext(anatomy, variant.sizes, setup),
                    changes: Model.suggestions(anatomy, variant, setup, variants.filter((v) => v.sizes))
                        .map((s) => s.change),
                };
            }""",
            [name, kind, asked],
        )
        assert bool(found) == (setup.problem(offer.anatomy) is None), setup
        if found:
            fit = advice.assess(offer.anatomy, offer.candidates[kind], setup)
            keys = ("kv", "recurrent", "total", "verdict", "longest", "command")
            expected = fit.kv_bytes, fit.recurrent_bytes, fit.total_bytes, fit.verdict, fit.longest_context, fit.command
            assert tuple(found[key] for key in keys) == expected, setup
            assert [
                [share[key] for key in ("capacity", "weights", "cache", "working")] for share in found["shares"]
            ] == [[use.capacity_bytes, use.weight_bytes, use.cache_bytes, use.working_bytes] for use in fit.devices]
            speeds = {
                "decode": fit.decode_tps,
                "prefill": fit.prefill_tps,
                "ceiling": fit.ceiling_tps,
                "source": fit.speed_source,
            }
            assert found["speeds"] == pytest.approx(speeds), setup
            nearest = advice.suggestions(offer.anatomy, offer.candidates[kind], setup, offer.candidates.values(), TABLE)
            assert found["changes"] == [suggestion.change for suggestion in nearest], setup
            verdicts.add(fit.verdict)
    assert len(verdicts) == 4


def test_the_calculator_refuses_the_setups_for_vllm_that_the_python_model_does(visit, published):
    machines = ["P100", "V100 32GB", "T4", "4090 + 7900 XTX", *(f"{count}x L40S" for count in range(1, 9))]
    page, outcomes = visit(), set()
    for name, names, group in itertools.product(MODELS, machines, (1, 64, 128)):
        offer, setup = published[2][name], Setup(hardware.resolve(names, TABLE), 8192, engine="vllm")
        found = page.evaluate(
            """([name, devices, group_size]) => Model.problem(
                DATA.models.find((model) => model.name === name).anatomy,
                { devices: devices.map(State.device), engine: "vllm", cache: "f16", gpuLayers: null, cpuExperts: 0 },
                { group_size },
            )""",
            [name, [device.name for device in setup.devices], group],
        )
        expected = setup.problem(offer.anatomy, replace(offer.candidates["Q8_0"].sizes, group_size=group))
        assert bool(found) == bool(expected), (name, names, group)
        outcomes.add(bool(found))
    assert outcomes == {True, False}


def test_the_calculator_is_drawn_and_its_link_restores_it(visit, published):
    page = visit()
    page.locator("#model").select_option("dense")
    page.locator("#variant").select_option("Q4_K_M")
    page.get_by_role("button", name="Add a GPU").click()
    page.get_by_label("Device").first.select_option("RTX 5090 32GB")
    page.get_by_label("Cache type").select_option("q8_0")
    page.get_by_label("Sequences at once").fill("2")
    page.get_by_role("button", name="Copy link").click()
    offer, setup = published[2]["dense"], Setup(hardware.resolve("5090 + 4090", TABLE), 8192, 2, "q8_0")
    shares = memory.place(offer.anatomy, offer.candidates["Q4_K_M"].sizes, setup)
    for shown in (page, visit("#" + page.evaluate("navigator.clipboard.readText()").partition("#")[2])):
        expect(shown.locator("#own-command")).to_have_text(
            advice.command(offer.candidates["Q4_K_M"].path, setup, shares)
        )
        widths = [bar.bounding_box()["width"] for bar in shown.locator(".bar .weights").all()]
        assert widths[0] / widths[1] == pytest.approx(shares[0].weight_bytes / shares[1].weight_bytes, rel=0.01)
    expect(visit("#gpu=<b>&context=-1").locator("#warnings li")).to_have_count(2)


def test_the_chart_has_error_bars_a_front_and_the_dominated(visit):
    page = visit()
    front, best, beaten = page.evaluate("document.getElementById('quality-chart').data")
    assert front["y"] == best["y"] == [0.3, 0.03, 0.002] and beaten["text"] == ["Q4_1"]
    expect(page.locator("#quality-chart .yerror")).to_have_count(4)
    expect(page.locator("#variants tbody tr").nth(1)).to_contain_text("dominated by Q4_K_M")


def test_the_table_sorts_and_opens_a_variant_by_keyboard(visit, published):
    page = visit()
    page.locator("#only").check()
    names = page.locator("#variants tbody tr:visible th button")
    page.get_by_role("button", name="KLD").focus()
    page.keyboard.press("Enter")
    expect(names).to_have_text(["Q8_0", "Q4_K_M", "Q4_1", "Q2_K"])
    page.keyboard.press("Space")
    expect(names).to_have_text(["Q2_K", "Q4_1", "Q4_K_M", "Q8_0"])
    for key in ["Tab"] * 5 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#details")).to_be_focused()
    expect(page.locator("#details-name")).to_have_text("Q2_K")
    expect(page.locator("#provenance")).to_contain_text("c0ffee")
    (heatmap,) = page.evaluate("document.getElementById('bits-chart').data")
    kind = published[2]["experts"].tensor_types["Q2_K"]["blk.5.ffn_down_exps.weight"]
    assert (kind, heatmap["z"][heatmap["y"].index("ffn_down_exps")][heatmap["x"].index("5")]) == ("Q3_K", 3.4375)


def test_the_arrow_keys_walk_through_the_gpus(visit):
    page, seen = visit(), []
    page.locator("#gpu").focus()
    for _ in range(4):
        page.keyboard.press("ArrowDown")
        seen.append(page.locator("#table-setup").text_content())
    assert seen == [f"{device.name} at 8,192 tokens" for device in TABLE[:4]]


def test_it_follows_the_theme_and_fits_a_phone(visit):
    backgrounds = []
    for scheme in ("light", "dark"):
        page = visit(color_scheme=scheme, viewport={"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    page.get_by_role("button", name="Light").click()
    assert backgrounds[1] != backgrounds[0] == page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_user_text_stays_text(visit, published):
    page, catalog = visit("#model=hybrid&variant=broken"), published[1]
    expect(page.locator("#variants tbody tr").last).to_contain_text(f"failed {HOSTILE}")
    expect(page.locator("#provenance")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    assert list(csv.DictReader(io.StringIO(spreadsheet.render(catalog))))[-1]["error"] == f"'{HOSTILE}"
    assert r"=1+1 \</script>\<img src=x onerror=alert(1)> \`id\` $(id) 'a' [b\](c) \| d" in markdown.render(catalog)
