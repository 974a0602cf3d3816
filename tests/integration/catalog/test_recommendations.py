"""The files that a catalog recommends, and what it says when none fits."""

from quantmill.catalog import fits, markdown
from quantmill.config import hardware
from quantmill.fit import advice
from quantmill.fit.setup import Setup
from quantmill.release import cards
from support.showcase import TABLE


def recommend(shown, model, gpus, context=8192):
    return fits.recommend(model, shown.offers[model], Setup(hardware.resolve(gpus, TABLE), context), TABLE)


def test_each_runtime_that_runs_on_the_machine_gets_its_own_file(shown):
    found = recommend(shown, "small", "4090")
    (served,) = found.other_engines
    assert (found.variant, found.change, found.alternatives) == ("Q8_0", None, [])
    assert (served.engine, served.variant) == ("vllm", "fp8") and served.command.startswith("vllm serve")
    assert markdown.recommendation(served) == "With vLLM on RTX 4090 24GB at 8192 tokens, run fp8."
    (mac,) = recommend(shown, "small", "M4 Max").other_engines
    assert (mac.engine, mac.variant) == ("mlx-lm", "tuned-mlx-4.5bpw") and mac.command.startswith("mlx_lm.server")
    assert recommend(shown, "small", "CPU").other_engines == []


def test_when_nothing_fits_each_change_has_the_best_file_after_it(shown):
    found = recommend(shown, "small", "4060 Ti 16GB", 110_000)
    assert (found.variant, found.change) == ("Q4_K_M", "a q8_0 cache") and "-ctk q8_0" in found.command
    assert [other.variant for other in found.alternatives[:2]] == ["Q4_K_M", "Q2_K"]
    said = markdown.recommendation(recommend(shown, "huge", "3090"))
    assert "nothing fits. Any one of these does: Q2_K with the experts of 59 layers on the CPU, which takes 21" in said


def test_a_card_says_what_would_fit_where_none_of_its_files_does(shown, tmp_path):
    offer, machines = shown.offers["small"], {"4060 Ti 16GB": 110_000, "4090": 8192}
    setups = [Setup(hardware.resolve(gpus, TABLE), context) for gpus, context in machines.items()]
    rows = [
        row.model_copy(update={"fit": [advice.assess(offer.anatomy, offer.candidates[row.name], s) for s in setups]})
        for row in shown.catalog.variants
        if row.model == "small" and row.name in offer.candidates
    ]
    found = [recommend(shown, "small", *machine) for machine in machines.items()]
    catalog = shown.catalog.model_copy(update={"variants": rows, "recommendations": found})
    repos = [repo for repo in shown.release.repos if repo.name == "small-GGUF"]
    cards.write(catalog, shown.release.model_copy(update={"repos": repos}), tmp_path)
    card = (tmp_path / "small-GGUF/README.md").read_text().replace("\\", "")
    assert "none fits" in card and "nothing fits. Any one of these does: Q4_K_M with a q8_0 cache;" in card
    assert "With llama.cpp on RTX 4090" not in card
