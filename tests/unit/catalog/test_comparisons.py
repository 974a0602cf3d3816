"""What a catalog says of files that win, tie and lose."""

import csv

import pytest

from quantmill.catalog import markdown, objections, spreadsheet
from quantmill.config.accuracy import Gates
from quantmill.errors import QuantmillError
from quantmill.evaluate import against_stock, comparison
from quantmill.evaluate.divergence import beyond_gates
from quantmill.records.catalog import Catalog, Entry, ModelEntry
from quantmill.records.lock import GGUF_SHAPE
from support.scored_rows import divergence, row


@pytest.fixture(scope="module")
def rows():
    made = [
        row("reference", "reference", 9000, {"chat": 0, "code": 0}),
        row("small", "stock", 1000, {"chat": 0.2, "code": 0.2}),
        row("large", "stock", 3000, {"chat": 0.0125, "code": 0.0125}),
        row("theirs", "existing", 2000, {"chat": 0.04, "code": 0.04}),
        row("tied", "tuned", 2000, {"chat": 0.04, "code": 0.04}),
        row("mixed", "tuned", 1995, {"chat": 0.01, "code": 0.05}),
        row("between", "tuned", 2500, {"chat": 0.0112, "code": 0.0112}),
        row("broken", "tuned", None, {}, status="failed"),
    ]
    return {entry.name: entry for entry in against_stock.compared(made)}


@pytest.fixture(scope="module")
def catalog(rows):
    model = ModelEntry(name="m", source="m", commit=None, shape=GGUF_SHAPE, parameters=1, parity=None, corpora={})
    return Catalog(quantmill="1", models=[model], variants=list(rows.values()), warnings=[])


def test_the_baseline_takes_in_a_rival_that_is_itself_set_against_the_others(rows):
    found = rows["between"].against_stock
    assert found.baseline == {"theirs": 0.5, "large": 0.5} and found.verdict == "better"
    assert found.kld_ratio_interval[0] < 0.0112 / (0.04 * 0.0125) ** 0.5 < found.kld_ratio_interval[1]
    assert found.kld_ratio**2 == pytest.approx(found.by_corpus["chat"].kld_ratio * found.by_corpus["code"].kld_ratio)
    assert rows["theirs"].against_stock.baseline == {"small": 0.5, "large": 0.5} and not rows["theirs"].against
    assert rows["small"].against_stock.kld_ratio_interval == [1, 1]
    assert not (rows["reference"].against or rows["broken"].against or rows["broken"].against_stock)


def test_pairing_shows_a_difference_that_the_standard_errors_would_hide():
    ours, theirs = row("ours", "tuned", 1, {"chat": 0.09}), row("theirs", "stock", 1, {"chat": 0.1})
    assert theirs.divergence["chat"].kld - ours.divergence["chat"].kld < 2 * theirs.divergence["chat"].kld_stderr
    assert comparison.between(ours, theirs).verdict == "better" and comparison.dominates(ours, theirs, "chat")
    assert comparison.between(theirs, ours).verdict == "worse" and objections.better_file(theirs, [ours]) is ours


def test_a_tie_is_no_win_and_dominates_nothing(rows):
    tied, theirs = rows["tied"], rows["theirs"]
    assert tied.against[0].verdict == "same" and tied.against[0].kld_ratio != 1
    assert "is the same size and shows no measurable difference in KLD" in comparison.sentence("tied", tied.against[0])
    for one, other in ((tied, theirs), (theirs, tied), (tied, tied)):
        assert not comparison.dominates(one, other, "chat") and not objections.better_file(one, [other])


def test_a_larger_file_that_is_closer_does_not_win(rows):
    found = {
        name: (rows[name].against[0].verdict, rows[name].against[0].trade_off) for name in ("large", "small", "mixed")
    }
    assert found == {"large": ("better", True), "small": ("worse", True), "mixed": ("better", False)}
    said = comparison.sentence("large", rows["large"].against[0])
    assert "large is 50% larger" in said and said.endswith("so neither wins.")
    assert not comparison.dominates(rows["large"], rows["theirs"], "chat")


def test_a_mean_is_labelled_and_a_loss_on_one_text_is_named(rows):
    said = comparison.sentence("mixed", rows["mixed"].against[0])
    assert "less KLD" in said and "as a geometric mean over chat and code. On code it shows 2" in said


def test_an_exact_copy_of_the_reference_is_a_rival_and_does_not_bend_the_baseline(rows):
    exact = row("exact", "existing", 9000, {"chat": 1e-17, "code": 1e-17})
    found = {entry.name: entry for entry in against_stock.compared([*rows.values(), exact])}
    assert found["between"].against_stock == rows["between"].against_stock
    ours, theirs = found["between"].against[1], found["exact"].against[0]
    assert [(one.kld_ratio, one.verdict, one.trade_off) for one in (ours, theirs)] == [
        (None, "worse", True),
        (0, "better", True),
    ]


def test_text_that_calibration_saw_is_left_out():
    ours = row("ours", "tuned", 1, {"chat": 0.001, "code": 0.2}, seen_corpora=["chat"])
    found = comparison.between(ours, row("theirs", "existing", 1, {"chat": 0.1, "code": 0.1}))
    assert (found.verdict, list(found.by_corpus)) == ("worse", ["code"])


def test_without_paired_documents_a_ratio_has_no_interval_and_claims_nothing():
    ours, theirs = row("ours", "tuned", 1, {"chat": 0.01}), row("theirs", "existing", 1, {"chat": 0.1})
    stored = ours.model_dump(mode="json") | {"against_stock": {"kld_ratio": 0.1, "bytes_saved": None}}
    for field in ("by_document", "documents", "kld_median", "kld_p999"):
        del stored["divergence"]["chat"][field]
    earlier = Entry.model_validate(stored)
    other_text = {"chat": ours.divergence["chat"].model_copy(update={"corpus_sha256": "other"})}
    pairs = [(earlier, theirs), (ours.model_copy(update={"divergence": other_text}), theirs)]
    pairs.append([row(name, "tuned", 1, {"chat": kld}, documents=1) for name, kld in (("a", 0.01), ("b", 0.1))])
    for found in [earlier.against_stock, *(comparison.between(*pair) for pair in pairs)]:
        assert found.kld_ratio < 0.2 and (found.kld_ratio_interval, found.verdict) == (None, "same")
        assert "no interval" in comparison.cell(found) and "no interval" in comparison.sentence("ours", found)


def test_the_readme_gives_each_text_apart(catalog):
    lines = [" ".join(line.split()) for line in markdown.render(catalog).splitlines()]

    def line(start):
        return next(line for line in lines if line.startswith(start))

    assert "geometric mean" in line("- Mean KLD") and "400 scored tokens in 40 documents" in line("- code:")
    assert line("| mixed | theirs |").endswith("| wins | better on chat; worse on code |")
    assert "no measurable difference" in line("| tied | theirs |")
    assert "closer, but larger" in line("| large | theirs |")
    assert "| 0.2" in line("| chat | mixed |") and "| 1.2" in line("| code | mixed |")


def test_the_spreadsheet_has_every_interval(catalog, rows):
    cells = next(line for line in csv.DictReader(spreadsheet.render(catalog).splitlines()) if line["name"] == "mixed")
    found = rows["mixed"]
    assert float(cells["against_stock.kld_ratio_high"]) == found.against_stock.kld_ratio_interval[1]
    assert (cells["against.theirs.verdict"], cells["against.theirs.by_corpus.code.verdict"]) == ("better", "worse")
    assert (float(cells["chat.kld_p999"]), cells["chat.documents"]) == (found.divergence["chat"].kld_p999, "40")


@pytest.mark.parametrize(
    ("gates", "reasons"),
    [
        ({"max_kld": 0.05}, ["its KLD on code is 0.1, above gates.max_kld of 0.05"]),
        ({"max_kld": 0.3, "max_kld_p99": 0.3}, ["its KLD p99 on chat is 0.5, above gates.max_kld_p99 of 0.3"]),
        ({"min_top1": 0.89}, ["its top-1 on chat is 0.88, below gates.min_top1 of 0.89"]),
        ({"max_kld": 0.05, "corpus": "chat"}, []),
        ({"min_top1": 0.9, "max_kld_p99": 0.3, "corpus": "code"}, []),
    ],
)
def test_each_gate_judges_its_figure_on_its_corpora(gates, reasons):
    found = {"chat": divergence([0.5] + [0.01] * 19), "code": divergence([0.1] * 4)}
    assert list(beyond_gates(found, Gates(**gates))) == reasons


def test_a_gates_corpus_must_be_measured_and_used():
    with pytest.raises(QuantmillError, match=r"not in evaluate\.divergence; choose one of chat"):
        Gates(max_kld=0.1, corpus="caht").check_corpus(["chat"])
    with pytest.raises(QuantmillError, match="no gate uses it"):
        Gates(corpus="chat").check_corpus(["chat"])


def test_the_smallest_passing_file_is_whole_and_not_rejected(rows):
    rejected = {name: entry.model_copy(update={"rejected": True}) for name, entry in rows.items()}
    assert objections.smallest_passing([*(rows | {"small": rejected["small"]}).values()]) == "mixed"
    assert objections.smallest_passing([rows["reference"], rows["broken"], rejected["large"]]) is None
