"""The catalog's page in Chromium, with no network."""

import csv
import io
import itertools
import random
import re
import shlex
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from quantmill.catalog import fits, markdown, quality, spreadsheet, terms
from quantmill.config import hardware, models
from quantmill.config.sizes import parse_tokens
from quantmill.fit import advice, alternatives, choice, memory
from quantmill.fit.servers import SERVERS
from quantmill.fit.setup import Setup
from quantmill.records.catalog import Flag
from quantmill.records.results import DocumentSums
from support import scored_rows
from support.project import ROOT
from support.showcase import HOSTILE, MODELS, PHONE, TABLE
from support.showcase import table_row as row

# This gives the page's model for a name, and its setup for a Python one that `for_page` has described.
IN_PAGE = """const model = DATA.models.find((each) => each.name === name), { anatomy } = model;
    const { rows } = State.read("#" + new URLSearchParams(asked.devices.map((device) => ["gpu", device])));
    const setup = { ...asked, devices: State.resolve({ rows, unknown: [] }).setup.devices };"""


def for_page(setup):
    keys = {"context": "context", "sequences": "sequences", "cache": "cache_type", "engine": "engine"}
    keys |= {"gpuLayers": "gpu_layers", "cpuExperts": "cpu_experts", "ramGib": "ram_gib", "minTps": "min_tps"}
    named = {"devices": [device.name for device in setup.devices], "ramBandwidth": setup.ram_bandwidth_gbs}
    return named | {theirs: getattr(setup, ours) for theirs, ours in keys.items()}


@pytest.fixture(scope="module")
def pages(shown, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my site")
    (folder / "local.html").write_text(shown.page())
    (folder / "published.html").write_text(shown.page(published=True))
    return {path.stem: path for path in folder.iterdir()} | {"example": ROOT / "example/index.html"}


@pytest.fixture
def visit(open_page, pages):
    return lambda link="", which="local", **options: open_page(pages[which], link, **options)


def copied(page, button):
    button.click()
    return page.evaluate("navigator.clipboard.readText()")


def test_the_page_leads_with_what_tuning_saves_and_then_the_best_file_that_fits(visit, shown):
    page = visit()
    against = next(entry.against_stock for entry in shown.catalog.variants if entry.method == "tuned")
    lead = page.locator("main section").first
    expect(lead).to_contain_text(f"{against.bytes_saved / 1e9:.2f} GB (15%) smaller than the baseline")
    expect(lead).to_contain_text(f"{1 - against.kld_ratio:.0%} less KLD")
    expect(lead).to_contain_text(
        "Ratio {:.2f} ({:.2f} to {:.2f})".format(against.kld_ratio, *against.kld_ratio_interval)
    )
    expect(lead).to_contain_text("Worse on languages.")
    expect(lead).to_contain_text("480 scored tokens in 48 documents of 4 texts")
    expect(lead.locator(".figure small")).to_have_text(["better", "better", "better", "worse", "better"])
    expect(page.locator("#pick")).to_have_text("Q4_K_M headroom")
    expect(page.locator("#reason")).to_contain_text("The next better one, Q8_0, needs more memory")
    page.get_by_label("Device", exact=True).select_option("H100 SXM")
    expect(page.locator("#pick")).to_contain_text("Q8_0")
    page.locator("#context").fill("32k")  # The field keeps the focus until Copy is pressed.
    words = shlex.split(copied(page, page.get_by_role("button", name="Copy", exact=True).first))
    assert words[:5] == ["llama-server", "-m", shown.offers["experts"].candidates["Q8_0"].path, "-c", "32768"]


def test_when_nothing_fits_it_says_so_and_ranks_the_files_again_for_each_change(visit):
    page = visit("#model=small&sequences=21")
    where = "RTX 4090 24GB (llama.cpp, 21 users with 8,192 tokens each, f16 cache)"
    expect(page.locator("#pick")).to_have_text("Nothing fits")
    for part in ("#reason", "#table-setup", "#running", "#quality-chart", "#speed-chart", "#model-table"):
        expect(page.locator(part)).to_contain_text(where)
    expect(page.locator("#answer .command, #running .command, #variants .estimate")).to_have_count(0)
    expect(page.locator("#answer li").first).to_contain_text("With a q8_0 cache: Q8_0")
    for index in range(page.locator("#answer li").count()):
        offered = page.locator("#answer li").nth(index)
        name = offered.locator("strong").text_content()
        offered.get_by_role("button", name="Use").click()
        expect(page.locator("#pick")).to_contain_text(name)
        page.go_back()
        expect(page.locator("#pick")).to_have_text("Nothing fits")
    page.locator("#memory-0").fill("1")
    expect(page.locator("#reason")).to_contain_text("No file fits RTX 4090 1GB")


def test_a_verdict_counts_the_hosts_ram_or_says_how_much_it_needs(visit):
    page = visit("#model=huge&gpu=RTX 3090 24GB&cpu_experts=61&variant=Q4_K_M")
    verdict = row(page, "Q4_K_M").locator(".verdict")
    expect(verdict).to_have_text("headroom if 367.7 GiB of RAM is free")
    page.locator("#ram").fill("64GB")
    expect(verdict).to_have_text("does not fit")
    expect(page.locator("#reason")).to_contain_text("of RAM, where 57.6 GiB is usable")
    page.locator("#ram").fill("384")
    expect(page.locator("#pick")).to_have_text("Q4_K_M fits")
    expect(row(page, "Q4_K_M").locator(".decode")).to_have_text("~4.1 t/sempty: ~4.4 t/s")
    page.locator("#ram_bandwidth").fill("460")
    expect(row(page, "Q4_K_M").locator(".decode")).to_contain_text("~14 t/s")


def test_with_ram_the_answer_is_the_best_file_that_the_whole_machine_runs_and_its_trades(visit):
    page = visit("#context=32k&gpu=RTX+4080&ram=64")
    expect(page.locator("#pick")).to_have_text("Q8_0 fits")
    expect(page.locator("#answer .command code")).to_contain_text("--n-cpu-moe 32 ")
    expect(page.locator("#answer .figures")).to_contain_text("~29 t/s")
    expect(page.locator("#trades li").last).to_contain_text("all on the GPU: Q2_K")
    expect(row(page, "Q8_0").locator(".fit")).to_contain_text("partly in RAM")
    page.get_by_text("What is kept in RAM").click()
    page.locator("#min_speed").fill("45")
    expect(page.locator("#pick")).to_have_text("Q4_K_M fits")
    expect(page.locator("#trades li").first).to_contain_text("Closer but slower")

    page = visit("#context=32k&gpu=RTX+4080")
    expect(page.locator("#pick .verdict")).to_have_class(re.compile("tight"))  # A heavy loss is not shown in green.
    page.locator("#trades").get_by_role("button", name="Use 32 GB").click()
    expect(page.locator("#pick")).to_have_text("Q8_0 fits")

    page = visit("#model=dense&gpu=RTX+4090&ram=64")
    expect(page.locator("#reason")).to_contain_text("No file reaches 10 t/s")
    expect(page.locator("#trades strong")).to_have_text(["tuned-3.9bpw"])
    expect(page.locator("#running")).to_contain_text("58 layers and the head")
    expect(page.locator("#model-table tbody tr").first).to_contain_text("Q8_00.00200hard to tell")


def test_an_offload_follows_the_hardware_unless_it_was_typed(visit):
    page = visit("#model=dense&gpu=RTX+4090")
    page.locator("#answer li", has_text="58 of 80 layers on the GPU").get_by_role("button", name="Use").click()
    command = page.locator("#answer .command code")
    expect(command).to_contain_text("-ngl 59 ")
    page.locator("#gpu-0").select_option("H100 SXM")
    expect(command).to_contain_text("-ngl 999 ")
    page.get_by_text("What is kept in RAM").click()
    page.locator("#gpu_layers").fill("70")
    page.locator("#gpu-0").select_option("B200 SXM")
    expect(command).to_contain_text("-ngl 70 ")


def test_the_page_keeps_to_the_limits_of_the_model_and_of_llama_cpp(visit):
    page = visit("#context=100k&gpu=RTX+4090&ram=64")
    expect(page.locator("#answer .command code")).to_contain_text("-c 40960 ")
    expect(page.locator("#answer .warning")).to_contain_text("beyond the model's own limit of 40,960")
    page = visit("#model=small&context=1k&sequences=300&gpu=H100+SXM")
    expect(page.locator("#reason")).to_contain_text("at most 256 users")
    expect(page.get_by_role("button", name="Switch to vLLM")).to_be_visible()
    expect(visit("#gpu=RTX+5090&gpu=RTX+4090").locator("#answer")).to_contain_text("order RTX 5090 32GB, RTX 4090 24GB")


def test_the_next_better_file_is_not_a_dominated_one(open_page, shown, tmp_path):
    rows = [each for each in shown.catalog.variants if each.model == "small" and each.method != "tuned"]
    offer = replace(shown.offers["small"], ranking=fits.ranking(rows))
    catalog = shown.catalog.model_copy(update={"variants": rows, "models": shown.catalog.models[1:2]})
    (tmp_path / "index.html").write_text(replace(shown, catalog=catalog, offers={"small": offer}).page())
    page = open_page(tmp_path / "index.html", "#gpu=RTX+3060&memory-0=6")
    expect(page.locator("#pick")).to_contain_text("Q2_K")
    assert offer.ranking.index("Q4_K_M") < offer.ranking.index("Q4_1") < offer.ranking.index("Q2_K")
    expect(page.locator("#reason")).to_contain_text("The next better one, Q4_K_M,")


def test_a_row_that_vllm_refuses_says_so_under_every_runtime(open_page, shown, tmp_path):
    flags = {"flags": [Flag(code="no-vllm", message="vLLM would not load it, as its groups are too small")]}
    rows = [each.model_copy(update=flags) if each.name == "gptq-4bit" else each for each in shown.catalog.variants]
    (tmp_path / "index.html").write_text(
        replace(shown, catalog=shown.catalog.model_copy(update={"variants": rows})).page()
    )
    expect(row(open_page(tmp_path / "index.html"), "gptq-4bit").locator(".fit")).to_contain_text("would not load it")


def test_each_edit_of_a_field_is_one_step_of_back(visit):
    page = visit()
    for value in ("16k", "32k"):
        page.locator("#context").fill(value)
    page.go_back()
    expect(page.locator("#context")).to_have_value("16k")


def test_a_bad_value_is_marked_and_leaves_no_verdict_or_command(visit):
    page = visit()
    bad = {"context": "lots", "sequences": "0", "ram": "-4", "memory-0": "0.5", "count-0": "17", "ram_bandwidth": "1,5"}
    for key, value in [*bad.items(), ("context", ""), ("context", "65M")]:
        field = page.locator(f"#{key}")
        before = field.input_value()
        field.fill(value)
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(page.locator(f"#{key}-error")).to_contain_text("Write")
        expect(page.locator(".command, .verdict:not(.failed), .estimate, .estimated")).to_have_count(0)
        field.fill(before)
        expect(page.locator("#pick")).to_have_text("Q4_K_M headroom")
    for word in ("32k", " 32 K ", "32,768", "1m"):
        page.locator("#context").fill(word)
        expect(page.locator("#answer")).to_contain_text(f"{parse_tokens(word):,} tokens")
    expect(visit("#gpu=<b>&model=none&cache=constructor").locator("#answer .warning")).to_have_count(3)


def test_back_undoes_a_step_and_the_link_holds_every_choice(visit, shown):
    page = visit()
    page.locator("#model").select_option("dense")
    page.get_by_role("button", name="Add a different GPU").click()
    page.locator("#gpu-0").select_option("RTX 5090")
    page.locator("#cache").select_option("q8_0")
    page.locator("#sequences").fill("2")
    row(page, "Q4_K_M").get_by_role("button").first.click()
    page.get_by_role("button", name="Size", exact=True).click()
    page.locator("#context").clear()
    page.locator("#context").press_sequentially("4096")
    page.go_back()
    expect(page.locator("#context")).to_have_value("8,192")
    offer, setup = shown.offers["dense"], Setup(hardware.resolve("5090 + 4090", TABLE), 8192, 2, "q8_0")
    shares = memory.place(offer.anatomy, offer.candidates["Q4_K_M"].sizes, setup)
    link = copied(page, page.get_by_role("button", name="Copy link"))
    for each in (page, visit("#" + link.partition("#")[2])):
        command = advice.command(offer.anatomy, offer.candidates["Q4_K_M"], setup, shares)
        expect(each.locator("#running .command code")).to_have_text(command)
        expect(each.locator("#variants tbody th").first).to_have_text("Q2_K")
        widths = [bar.bounding_box()["width"] for bar in each.locator(".bar .weights").all()]
        assert widths[0] / widths[1] == pytest.approx(shares[0].weight_bytes / shares[1].weight_bytes, rel=0.01)


def test_a_mac_and_a_custom_device_have_their_own_memory_and_bandwidth(visit, shown):
    page = visit("#gpu=Apple M4 16GB&ram=512&model=small")
    expect(page.locator("#reason")).to_contain_text("fit Apple M4 16GB (llama.cpp")
    expect(page.locator("#ram")).to_be_hidden()
    page.locator("#gpu-0").select_option("custom")
    page.locator("#kind-0").select_option("CUDA")
    for key, value in {"name": HOSTILE, "memory": "20", "bandwidth": "360", "tflops": "107", "count": "2"}.items():
        page.locator(f"#{key}-0").fill(value)
    own = hardware.table([models.DeviceSettings(name="mine", memory_gib=20, bandwidth_gbs=360, tflops=107)])
    offer = shown.offers["small"]
    fit = advice.assess(offer.anatomy, offer.candidates["Q8_0"], Setup(hardware.resolve("2x mine", own), 8192))
    page.reload()
    expect(page.locator("#reason")).to_contain_text(f"2x {HOSTILE} 20GB with 512 GB of RAM")
    expect(row(page, "Q8_0").locator(".decode")).to_contain_text(f"~{fit.decode_tps:.2g} t/s")


def test_under_another_runtime_rows_say_why_they_have_no_figures_and_open_their_own_details(visit):
    page = visit("#model=small")
    page.get_by_role("button", name="Switch to vLLM").click()
    expect(page.locator("#pick")).to_contain_text("fp8")
    expect(page.locator("#answer .warning")).to_contain_text("Estimates of vLLM's memory are checked against")
    for name, why in {"Q8_0": "runs in llama.cpp", "sinq-4bit": "in transformers", "broken": "no file"}.items():
        expect(row(page, name).locator(".fit")).to_contain_text(why)
        row(page, name).get_by_role("button").first.click()
        expect(page.locator("#details-name")).to_have_text(name)
        expect(page.locator("#running")).to_contain_text(why)
    row(page, "sinq-4bit").get_by_role("button").first.click()
    expect(row(page, "sinq-4bit").locator("th")).to_contain_text("SINQ")
    expect(page.locator("#running .command code")).to_contain_text("from quantmill.loader import load")
    row(page, "reference").get_by_role("button").first.click()
    expect(page.locator("#running .command code")).to_contain_text("vllm serve maker/small")
    page.locator("#gpu-0").select_option("Apple M4 Max")
    expect(page.locator("#pick")).to_have_text("vLLM cannot run this")
    expect(page.locator("#answer")).to_contain_text("In llama.cpp with an f16 cache, the choice is Q8_0")


def test_a_published_page_links_each_file_and_its_commands_fetch_it(visit, shown):
    page, flags = visit(which="published"), " -c 8192 -np 1 -ngl 999 -fa on --host 127.0.0.1 --port 8080"
    commands, links = page.locator("#answer .command code"), page.locator("#answer .download a")
    expect(commands).to_have_text(
        [f"llama-server -hf lab/experts-GGUF:Q4_K_M{flags}", "ollama run hf.co/lab/experts-GGUF:Q4_K_M"]
    )
    address = "https://huggingface.co/lab/experts-GGUF/resolve/main/experts-Q4_K_M.gguf?download=true"
    expect(links).to_have_attribute("href", address)
    published = [entry for entry in shown.catalog.variants if entry.model == "experts" and entry.published]
    expect(page.locator("#variants a")).to_have_count(len(published))
    page.locator("#engine").select_option("vllm")
    served = "vllm serve lab/experts-gptq-4bit --max-model-len 8192 --max-num-seqs 1 --host 127.0.0.1"
    expect(commands).to_have_text([served])

    page = visit("#model=huge&gpu=B200 SXM&count-0=2", "published")
    first = "huge-tuned-3.9bpw-00001-of-00007.gguf"
    expect(page.locator("#answer .command code")).to_contain_text([f"-hf lab/huge-tuned-GGUF -hff {first} -c"])
    expect(page.locator("#answer .download a")).to_have_count(7)
    expect(page.locator("#answer")).to_contain_text("Ollama cannot fetch")
    page.locator("#count-0").fill("16")
    row(page, "reference").get_by_role("button").first.click()
    expect(page.locator("#running")).to_contain_text("not published")
    assert "results/" not in page.content()


def test_measured_speeds_stand_apart_from_estimates_and_name_their_machine(visit):
    page = visit("#gpu=RTX 3090")
    expect(page.locator("#measured h3")).to_have_text("On NVIDIA GeForce RTX 4090 + Some CPU (1 thread), in llama.cpp")
    expect(page.locator("#measured tbody")).to_contain_text("123.4")
    expect(page.locator(".measured")).to_have_count(0)
    expect(page.locator("#answer")).to_contain_text("estimates for RTX 3090 24GB. This file was not timed")
    page.locator("#gpu-0").select_option("RTX 4090")
    page.locator("#context").fill("4k")
    expect(page.locator("#answer .measured")).to_have_text("123.4 t/s, measured")
    expect(page.locator("#running")).to_contain_text("40,960 the model's own limit")
    page.locator("#sequences").fill("4")
    expect(page.locator("#running")).to_contain_text("limited by memory")


def test_terms_flags_and_tasks_are_explained_where_they_stand(visit):
    page = visit("#gpu=RTX 3090&count-0=2&cache=q8_0&cpu_experts=3&ram=64")
    page.locator("#answer").get_by_role("button", name="KLD").click()
    expect(page.locator("#explanation")).to_be_visible()
    expect(page.locator("#explanation")).to_have_text(terms.TERMS["kld"])
    page.keyboard.press("Escape")
    row(page, "Q2_K").get_by_role("button", name="fallback").click()
    expect(page.locator("#explanation")).to_have_text("3 matrices fell back.")
    flags = re.findall(r" (--?[a-z][\w-]*)", page.locator("#answer .command code").text_content())
    expect(page.locator("#answer details code")).to_have_text(flags)
    expect(page.locator(".accuracy:visible tbody tr").first).to_contain_text("referencequiz75.0%")
    expect(page.locator("#samples dd")).to_have_text(HOSTILE)


def test_the_page_has_the_figures_of_the_python_model(visit, shown):
    page, draw, verdicts, kinds, traded = visit(), random.Random(0), set(), set(), 0
    machines = ["4090", "3060", "5090 + 4090", "4x A100 80GB", "3x 3090", "M2 Max 32GB", "M3 Ultra", "7900 XTX"]
    for name, names, _ in itertools.product(MODELS, [*machines, "CPU", "DGX Spark"], range(5)):
        engine, offer = draw.choice(["llama.cpp"] * 3 + ["vllm"]), shown.offers[name]
        ranked = offer.ranked(engine)
        candidate, context = draw.choice(ranked), draw.choice([1000, 4096, 50_000, 262144])
        cache = draw.choice(["f16", draw.choice(list(SERVERS[engine].caches))])
        offload = draw.choice([None, None, None, 0, 7, 40]), draw.choice([0, 0, 0, 5])
        host = {"ram_gib": draw.choice([None, 12.5, 64, 512]), "ram_bandwidth_gbs": draw.choice([89.6, 400])}
        host["min_tps"] = draw.choice([10, 40])
        setup = Setup(hardware.resolve(names, TABLE), context, draw.choice([1, 1, 4]), cache, engine, *offload, **host)
        found = page.evaluate(
            """([name, asked, ranked, own]) => {"""
            + IN_PAGE
            + """const fileOf = (name) => model.variants.find((variant) => variant.name === name).files[setup.engine];
                if (Model.problem(anatomy, setup, fileOf(own).sizes)) return false;
                const files = ranked.map(fileOf), fit = Model.assess(anatomy, fileOf(own), setup);
                const options = Choice.options(anatomy, files, setup), best = Choice.best(options);
                const remedies = best ? [Alternatives.withRam(anatomy, files, setup)]
                    : Alternatives.find(anatomy, files, setup);
                return {
                    ...fit,
                    longest: Model.longestContext(anatomy, fileOf(own).sizes, fit.setup),
                    chosen: best ? [best, ...Choice.trades(options, best)].map(({ file }) => file.name) : [],
                    changes: remedies.filter(Boolean).map(({ change, file }) => [change, file.name]),
                };
            }""",
            [name, for_page(setup), [each.name for each in ranked], candidate.name],
        )
        assert bool(found) == (setup.problem(offer.anatomy, candidate.sizes) is None), setup
        if not found:
            continue
        fit = advice.assess(offer.anatomy, candidate, setup)
        keys = ("kv", "recurrent", "total", "verdict", "longest", "command", "ramNeeded")
        expected = fit.kv_bytes, fit.recurrent_bytes, fit.total_bytes, fit.verdict, fit.longest_context, fit.command
        assert tuple(found[key] for key in keys) == (*expected, fit.ram_needed_bytes), setup
        assert [[share[key] for key in ("capacity", "weights", "cache", "working")] for share in found["shares"]] == [
            [use.capacity_bytes, use.weight_bytes, use.cache_bytes, use.working_bytes] for use in fit.devices
        ]
        if fit.verdict == "does not fit":
            assert found["empty"] is found["full"] is fit.empty_decode_tps is None
        else:
            speeds = {"decode": fit.decode_tps, "prefill": fit.prefill_tps, "ceiling": fit.ceiling_tps}
            assert found["full"] == pytest.approx(speeds | {"source": fit.speed_source}), setup
            assert found["empty"]["decode"] == pytest.approx(fit.empty_decode_tps), setup
        options = choice.options(offer.anatomy, ranked, setup)
        if best := choice.best(options):
            assert found["chosen"] == [option.name for option in (best, *choice.trades(options, best))], setup
            others = list(filter(None, [alternatives.with_ram(offer.anatomy, ranked, setup)]))
            traded += len(found["chosen"]) > 1
        else:
            others = alternatives.find(offer.anatomy, ranked, setup, TABLE)
        assert found["changes"] == [[other.change, other.candidate.name] for other in others], setup
        kinds |= {other.kind for other in others}
        verdicts.add(fit.verdict)
    assert traded and len(verdicts) == 4 and kinds == {"cache", "context", "sequences", "offload", "ram", "devices"}


def test_speeds_in_vllm_come_from_the_nearest_number_of_requests_that_was_timed(visit, shown):
    page, offer = visit("#model=small&engine=vllm&context=4096&sequences=8"), shown.offers["small"]
    expect(page.locator("#answer")).to_contain_text("70.0 t/s, measured")
    expect(page.locator("#in-vllm")).to_contain_text("It was loaded and run in vLLM 0.32.0")
    script = """const file = model.variants.find((variant) => variant.name === "fp8").files.vllm;
        return Model.assess(anatomy, file, setup).full; }"""
    for count, source, (low, high) in ((1, "measured", (89.9, 90.1)), (2, "scaled", (80, 90)), (7, "scaled", (70, 80))):
        setup = Setup(hardware.resolve("4090", TABLE), 4096, count, engine="vllm")
        fit = advice.assess(offer.anatomy, offer.files["vllm"]["fp8"], setup)
        found = page.evaluate("([name, asked]) => {" + IN_PAGE + script, ["small", for_page(setup)])
        assert found["source"] == fit.speed_source == source and low < fit.decode_tps < high
        assert (found["decode"], found["prefill"]) == pytest.approx((fit.decode_tps, fit.prefill_tps))


def test_on_a_mac_the_page_offers_the_mlx_file_with_the_command_of_the_python_model(visit, shown):
    page, offer = visit("#model=small&gpu=Apple M4 Max 128GB&sequences=3"), shown.offers["small"]
    page.get_by_role("button", name="Switch to mlx-lm").click()
    expect(page.locator("#pick")).to_have_text("tuned-mlx-4.5bpw headroom")
    setup = Setup(hardware.resolve("M4 Max", TABLE), 8192, 3, engine="mlx-lm")
    command = advice.assess(offer.anatomy, *offer.ranked("mlx-lm"), setup).command
    expect(page.locator("#answer .command code")).to_have_text(command)
    expect(page.locator("#answer details code")).to_have_text(re.findall(r" (--[a-z-]+)", command))
    page.get_by_label("Device", exact=True).select_option("H100 SXM")
    expect(page.locator("#pick")).to_have_text("mlx-lm cannot run this")
    page = visit("#model=small&gpu=Apple M4 Max 128GB&engine=mlx-lm", "published")
    expect(page.locator("#answer .command code")).to_contain_text("--model lab/small-tuned-mlx-4.5bpw")


def test_the_page_refuses_the_setups_for_vllm_that_the_python_model_does(visit, shown):
    machines = ["P100", "V100 32GB", "T4", "4090 + 7900 XTX", *(f"{count}x L40S" for count in range(1, 9))]
    page, outcomes = visit(), set()
    for name, names, group in itertools.product(MODELS, machines, (1, 64, 128)):
        offer, setup = shown.offers[name], Setup(hardware.resolve(names, TABLE), 8192, engine="vllm")
        script = (
            "([name, asked, group_size]) => {" + IN_PAGE + "return Model.problem(anatomy, setup, { group_size }); }"
        )
        found = page.evaluate(script, [name, for_page(setup), group])
        expected = setup.problem(offer.anatomy, replace(offer.candidates["Q8_0"].sizes, group_size=group))
        assert bool(found) == bool(expected), (name, names, group)
        outcomes.add(bool(found))
    assert outcomes == {True, False}


def test_the_chart_places_each_file_with_its_interval_and_fills_those_that_fit(visit):
    page = visit()
    points = page.locator("#quality-chart .point").evaluate_all(
        "(all) => all.map((p) => [p.textContent.split(':')[0], p.cy.baseVal.value, p.getAttribute('fill')])"
    )
    heights = {name: y for name, y, _ in points}
    assert (heights["Q4_K_M"] - heights["Q2_K"]) / (heights["Q8_0"] - heights["Q2_K"]) == pytest.approx(
        0.4595, abs=1e-3
    )
    assert [name for name, _, fill in points if "series" in fill] == ["Q2_K", "tuned-3.9bpw", "Q4_K_M", "Q4_1"]
    expect(page.locator("#quality-chart .interval")).to_have_count(len(points))
    expect(row(page, "Q4_1")).to_contain_text("dominated by Q4_K_M")
    row(page, "tuned-3.9bpw").get_by_role("button").first.click()
    colours = page.locator("#bits-chart .key i").evaluate_all("(all) => all.map((each) => each.style.background)")
    assert len(set(colours)) == len(colours) > 2


def test_a_files_own_interval_is_that_of_its_mean_however_long_the_documents_are():
    lengths = [10, 500, 20, 80, 300, 40]
    sums = DocumentSums(tokens=lengths, kld=[0.05 * length for length in lengths])
    entry = scored_rows.row("even", "stock", 1, {"text": 0.05})
    entry.divergence["text"] = entry.divergence["text"].model_copy(update={"kld": 0.05, "by_document": sums})
    assert quality.score(entry, ["text"]).interval == pytest.approx([0.05, 0.05])


def test_the_example_shows_its_charts(visit):
    page = visit(which="example")
    for marks in ("#quality-chart .point", "#speed-chart .line", "#bits-chart rect"):
        assert page.locator(marks).count() >= 4
    expect(page.locator("#savings")).to_contain_text("less KLD")


def test_the_table_sorts_and_opens_a_variant_by_keyboard(visit):
    page = visit()
    names = page.locator("#variants tbody th button.name")
    order = ["reference", "Q8_0", "fp8", "Q4_K_M", "tuned-mlx-4.5bpw", "tuned-3.9bpw"]
    order += ["Q4_1", "gptq-4bit", "sinq-4bit", "Q2_K"]
    page.locator("#variants").get_by_role("button", name="KLD", exact=True).focus()
    page.keyboard.press("Enter")
    expect(names).to_have_text([*order, "broken"])
    page.keyboard.press("Space")
    expect(names).to_have_text([*reversed(order), "broken"])
    names.first.press("Enter")
    expect(page.locator("#details")).to_be_focused()
    expect(page.locator("#details-name")).to_have_text("Q2_K")
    expect(page.locator("#provenance")).to_contain_text("c0ffee")
    expect(page.locator("#bits-chart rect", has_text="blk.5.ffn_down_exps")).to_have_text("blk.5.ffn_down_exps: Q3_K")


def test_the_arrow_keys_walk_through_the_gpus(visit):
    page = visit()
    page.locator("#gpu-0").focus()
    for name in ("RTX 5060 Ti 16GB", "RTX 5070 12GB", "RTX 5070 Ti 16GB"):
        page.keyboard.press("ArrowDown")
        expect(page.locator("#table-setup")).to_contain_text(name)


def test_it_follows_the_theme_and_on_a_phone_keeps_names_and_controls_in_view(visit):
    backgrounds = []
    for scheme, link in (
        ("light", "#model=huge&gpu=custom&memory-0=x&gpu=A40"),
        ("dark", "#model=huge&cpu_experts=61"),
    ):
        page = visit(link, "published", color_scheme=scheme, viewport=PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        cut = "(all) => all.filter((e) => !e.closest('.scroll') && e.getBoundingClientRect().right > innerWidth).length"
        assert page.locator("input, select, button").evaluate_all(cut) == 0
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    for box in (page.get_by_role("region", name=name) for name in ("All variants", "Tasks")):
        assert box.evaluate("(box) => { box.scrollLeft = 9999; return box.scrollLeft; }") > 100
        assert box.locator("tbody th").first.bounding_box()["x"] == pytest.approx(box.bounding_box()["x"], abs=1)
    page.get_by_role("button", name="Light").click()
    assert backgrounds[1] != backgrounds[0] == page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_user_text_stays_text(visit, shown):
    page, catalog = visit("#model=hybrid&variant=broken"), shown.catalog
    expect(page.locator("#variants tbody tr").last).to_contain_text(re.compile(f"failed.*{re.escape(HOSTILE)}"))
    expect(page.locator("#provenance")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    assert list(csv.DictReader(io.StringIO(spreadsheet.render(catalog))))[-1]["error"] == f"'{HOSTILE}"
    assert r"=1+1 \</script>\<img src=x onerror=alert(1)> \`id\` $(id) 'a' [b\](c) \| d" in markdown.render(catalog)
