"""The files that a catalog recommends, and what it says when none fits."""

import re

import pytest

from quantmill.catalog import fit_table, fits, objections
from quantmill.config import hardware
from quantmill.fit import advice
from quantmill.fit.setup import Setup
from quantmill.records.accuracy import ChatResult
from quantmill.records.catalog import Flag
from quantmill.release import cards
from support import scored_rows
from support.showcase import TABLE, TEXTS


def recommend(shown, model, gpus, context=8192):
    return fits.recommend(model, shown.offers[model], Setup(hardware.resolve(gpus, TABLE), context), TABLE)


def test_each_runtime_that_runs_on_the_machine_gets_its_own_file(shown):
    found = recommend(shown, "small", "4090")
    (served,) = found.other_engines
    assert (found.variant, found.change, found.alternatives) == ("Q8_0", None, [])
    assert (served.engine, served.variant) == ("vllm", "fp8") and served.command.startswith("vllm serve")
    assert fit_table.recommendation(served) == "With vLLM on RTX 4090 24GB at 8192 tokens, run fp8."
    (mac,) = recommend(shown, "small", "M4 Max").other_engines
    assert (mac.engine, mac.variant) == ("mlx-lm", "tuned-mlx-4.5bpw") and mac.command.startswith("mlx_lm.server")
    assert recommend(shown, "small", "CPU").other_engines == []


def test_when_nothing_fits_each_change_has_the_best_file_after_it(shown):
    found = recommend(shown, "small", "4060 Ti 16GB", 110_000)
    assert (found.variant, found.change) == ("Q4_K_M", "a q8_0 cache") and "-ctk q8_0" in found.command
    assert [other.variant for other in found.alternatives[:2]] == ["Q4_K_M", "Q2_K"]
    said = fit_table.recommendation(recommend(shown, "huge", "3090"))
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
    assert "none fits" in card and "nothing fits. Any one of these does: Q4_K_M with a q8_0 cache, at ~" in card
    assert "With llama.cpp on RTX 4090" not in card


def test_with_ram_the_catalog_and_the_card_give_the_file_for_the_whole_machine(shown, tmp_path):
    offer, setup = shown.offers["experts"], Setup(hardware.resolve("4080", TABLE), 32768, ram_gib=64)
    found = fits.recommend("experts", offer, setup, TABLE)
    assert (found.variant, found.change, found.trades[-1].variant) == ("Q8_0", None, "Q2_K")
    said = fit_table.recommendation(found)
    assert "64 GB of RAM at 32768 tokens, run Q8_0 with the experts of 32 layers on the CPU, at ~29 t/s." in said
    rows = [
        row.model_copy(update={"fit": [advice.assess(offer.anatomy, offer.candidates[row.name], setup)]})
        for row in shown.catalog.variants
        if row.model == "experts" and row.name in offer.candidates
    ]
    repos = [repo for repo in shown.release.repos if repo.name == "experts-GGUF"]
    catalog = shown.catalog.model_copy(update={"variants": rows})
    cards.write(catalog, shown.release.model_copy(update={"repos": repos}), tmp_path)
    card = (tmp_path / "experts-GGUF/README.md").read_text()
    assert "If in doubt, take [Q8_0]" in card
    assert re.search(r"with 64 GB of RAM \| +32768 \| Q8_0 +\| fits +\| +~29 \| --n-cpu-moe 32", card)
    assert re.search(r"or, faster[ |]+Q2_K", card)


def test_a_card_sends_its_reader_to_a_better_file_of_another_repository(shown, tmp_path):
    def tuned_card(kld):
        rows = [row for row in shown.catalog.variants if row.model == "small"]
        tuned = next(row for row in rows if row.name == "tuned-3.9bpw")
        worse = {corpus: scored_rows.divergence([kld * usual] * 12) for corpus, (usual, _) in TEXTS.items()}
        rows[rows.index(tuned)] = tuned.model_copy(update={"divergence": worse})
        repos = [repo for repo in shown.release.repos if repo.name in ("small-GGUF", "small-tuned-GGUF")]
        catalog = shown.catalog.model_copy(update={"variants": rows})
        cards.write(catalog, shown.release.model_copy(update={"repos": repos}), tmp_path)
        return (tmp_path / "small-tuned-GGUF/README.md").read_text()

    assert "If in doubt" not in tuned_card(0.045)
    assert "If in doubt, take [Q2_K](https://huggingface.co/lab/small-GGUF/resolve/main/small-Q2_K.gguf)" in tuned_card(
        0.4
    )


ENDLESS = Flag(code="chat-stop", message="1 of 3 answers to short questions did not end")
NO_STOP = Flag(code="chat-stop", message="the engine does not stop at </s>, which ends a turn")


@pytest.mark.parametrize(
    ("own", "references", "was_asked", "count"),
    [
        ([ENDLESS, Flag(code="fallback", message="")], [], True, 1),
        ([NO_STOP], [ENDLESS], True, 1),
        ([NO_STOP], [NO_STOP], True, 0),
        ([ENDLESS], [NO_STOP], True, 0),
        ([ENDLESS], [], False, 0),
        ([Flag(code="first-token", message="")], [], False, 1),
    ],
)
def test_only_a_fault_that_the_reference_lacks_counts_against_a_file(shown, own, references, was_asked, count):
    row, reference = (shown.catalog.variants[0].model_copy(update={"flags": flags}) for flags in (own, references))
    reference = reference if was_asked else reference.model_copy(update={"chat": ChatResult(has_template=True)})
    assert len([*objections.failed_checks(row, reference)]) == count
