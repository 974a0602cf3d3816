"""The interval of a KLD ratio covers the true ratio, in simulated corpora of which that ratio is known."""

import numpy as np
import pytest

from quantmill.evaluate import against_stock
from quantmill.maths import ratios
from quantmill.records.results import DocumentSums
from support import scored_rows

TRIALS = 1000  # A coverage of 95% is then measured to within 1.4 points.


def population(random, kind, count=100_000):
    """Return three files' sums of KLD over documents. Lengths and difficulties vary, and all files share them."""
    spread = 0.3 if kind == "even" else 1.0
    length, difficulty = random.lognormal(0, 0.8 * spread, (count, 1)), random.lognormal(0, spread, (count, 1))
    sums = length * difficulty * random.lognormal(0, 0.25, (count, 3)) * [0.8, 2.0, 0.5]
    if kind == "spikes":  # A few tokens go badly wrong, and each file has its own.
        sums += 0.3 * length * random.pareto(2.2, (count, 3))
    if kind == "sloped":  # The first file loses its lead on the hardest documents.
        sums[:, :1] *= difficulty**0.2
    return sums


def simulate(kind, sizes, powers):
    """Return the share of intervals that cover, and their median width over the narrowest that would."""
    random = np.random.default_rng(0)
    every = population(random, kind)
    truth, errors, margins = np.log(every.sum(0)) @ powers, [], []
    for _ in range(TRIALS):
        sets = [every[random.integers(len(every), size=size)] for size in sizes]
        errors.append(np.mean([np.log(sums.sum(0)) @ powers for sums in sets]) - truth)
        margins.append(ratios.log_margins(sets, powers))
    (below, above), errors = np.array(margins).T, np.array(errors)
    return np.mean((errors <= below) & (-errors <= above)), np.median(below + above) / 2 / np.quantile(
        abs(errors), 0.95
    )


@pytest.mark.parametrize("kind", ["even", "heavy", "spikes", "sloped"])
@pytest.mark.parametrize(
    ("documents", "powers", "widest"),
    [(2, [1, -1, 0], 6), (6, [1, -1, 0], 2.7), (16, [1, -0.4, -0.6], 1.8), (64, [1, -1, 0], 1.35)],
)
def test_the_interval_on_one_set_covers_and_is_not_needlessly_wide(kind, documents, powers, widest):
    coverage, width = simulate(kind, [documents], powers)
    assert coverage >= 0.93 and width < widest


# Small sets mostly lack the hardest documents. Where those go another way, every set errs alike, and none shows it.
@pytest.mark.parametrize(("kind", "least"), [("even", 0.93), ("heavy", 0.93), ("spikes", 0.93), ("sloped", 0.87)])
def test_the_interval_over_several_sets_covers(kind, least):
    coverage, width = simulate(kind, [24, 16, 12, 8, 4], [1, -0.4, -0.6])
    assert coverage >= least and width < 1.5


def test_a_catalogs_interval_covers_where_the_baseline_is_interpolated_and_chosen_among_equals():
    random = np.random.default_rng(0)
    shapes = [("tuned", 150, 0.04), ("stock", 100, 0.1), ("stock", 200, 0.025), ("existing", 200, 0.025)]
    rows = [scored_rows.row(f"{n}", method, size, {"text": 1}) for n, (method, size, _) in enumerate(shapes)]
    covered = []
    for _ in range(TRIALS):
        shared, drawn = random.lognormal(0, 0.8, 24), []
        for row, (*_, kld) in zip(rows, shapes, strict=True):
            sums = DocumentSums(tokens=[1] * 24, kld=(kld * shared * random.lognormal(0, 0.3, 24)).tolist())
            found = row.divergence["text"].model_copy(update={"kld": np.mean(sums.kld), "by_document": sums})
            drawn.append(row.model_copy(update={"divergence": {"text": found}}))
        low, high = against_stock.of(drawn[0], drawn).kld_ratio_interval
        covered.append(low <= 0.04 / 0.05 <= high)
    assert 0.93 <= np.mean(covered) < 0.995


def test_equal_documents_give_students_interval():
    differences = np.array([1, -2, 3, 0, -2]) * 1e-5
    margins = ratios.log_margins([np.c_[1 + differences, np.ones(5)]], [1, -1])
    assert margins == pytest.approx([2.776 * differences.std(ddof=1) / 5**0.5] * 2, rel=1e-3)


@pytest.mark.parametrize("sums", [[[1, 2]], [[1, 2], [0, 2]]])
def test_one_document_that_counts_gives_no_interval(sums):
    assert ratios.log_margins([np.array(sums, float), np.ones((9, 2))], [1, -1]) is None
