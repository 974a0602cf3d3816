import tracemalloc

import numpy as np
import pytest

from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer
from quantmill.maths import divergence as maths
from quantmill.maths.tally import MOST_SUMS, Scores, Tally
from quantmill.runtimes.runtime import Runtime

VOCAB = 32000


class Table(Runtime):
    """A runtime whose logits depend on the last token alone. It yields them in uneven batches."""

    fork = drop = end_tokens = None

    def __init__(self, logits, **abilities):
        self.table, self.vocab_size, self.computed = logits.astype(np.float32), logits.shape[1], 0
        vars(self).update(abilities)

    def reset(self):
        pass

    def feed(self, pieces):
        asked = [token for _, tokens, outputs in pieces for token in tokens[len(tokens) - outputs :]]
        self.computed += len(asked)
        yield from filter(len, np.split(self.table[asked], [5, 18]))


def exact_klds(original, changed):
    log_p, log_q = maths.log_softmax(original), maths.log_softmax(changed)
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)


@pytest.mark.parametrize("sharpness", [0.3, 2.0, 8.0])
@pytest.mark.parametrize("noise", [0.02, 0.7])
def test_the_figures_are_those_of_the_full_distributions(tmp_path, sharpness, noise):
    random = np.random.default_rng(0)
    original = sharpness * random.standard_normal((90, VOCAB))
    changed = original + noise * random.standard_normal(original.shape)
    windows = random.permutation(90).reshape(3, 30)
    scorer.score_reference([Table(original)], scorer.whole(windows.tolist()), tmp_path / "scores", 2)
    found = scorer.score_variant([Table(changed)], scorer.whole(windows.tolist()), tmp_path / "scores", 2)

    log_p, log_q = (maths.log_softmax(table[windows[:, :-1]]) for table in (original, changed))
    exact = (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)
    assert found["tokens"] == 3 * 29
    assert found["kld"] == pytest.approx(exact.mean(), rel=0.03)
    assert found["top1"] == (log_p.argmax(axis=-1) == log_q.argmax(axis=-1)).mean()
    surprise = -np.take_along_axis(log_q, windows[:, 1:, None], -1)
    assert found["perplexity"] == pytest.approx(np.exp(surprise.mean()), rel=1e-4)

    itself = scorer.score_variant([Table(original)], scorer.whole(windows.tolist()), tmp_path / "scores", 2)
    assert itself["kld"] < 1e-9 and itself["top1"] == 1


@pytest.mark.parametrize(
    ("abilities", "lanes", "computed"),
    [({"joins_pieces": True}, 1, 24), ({"joins_pieces": True}, 2, 24), ({}, 1, 34), ({"walks": True}, 1, 34)],
)
def test_only_the_marked_tokens_of_unequal_windows_are_scored(tmp_path, abilities, lanes, computed):
    random = np.random.default_rng(0)
    original = 8 * random.standard_normal((70, 2000))
    changed = original + 0.3 * random.standard_normal(original.shape)
    windows = [
        Window(source=0, text="", tokens=[*range(40)], document=7, scored=[(5, 10), (20, 30)]),
        Window(source=0, text="", tokens=[*range(40, 48)], document=3),  # Its first quarter is not scored.
        Window(source=0, text="", tokens=[*range(48, 60)], document=5, scored=[]),
        Window(source=0, text="", tokens=[*range(60, 70)], document=7, scored=[(7, 10)]),
    ]
    before = {3: [*range(41, 47)], 7: [*range(4, 9), *range(19, 29), *range(66, 69)]}
    scorer.score_reference([Table(original, **abilities)], iter(windows), tmp_path / "scores", 2)
    runtimes = [Table(changed, **abilities) for _ in range(lanes)]
    found = scorer.score_variant(runtimes, iter(windows), tmp_path / "scores", 2)

    exact, scored = exact_klds(original, changed), np.array(before[3] + before[7])
    assert (found["tokens"], found["documents"], found["by_document"].tokens) == (24, 2, [6, 18])
    assert found["by_document"].kld == pytest.approx([exact[own].sum() for own in before.values()], rel=1e-3)
    surprise = -maths.log_softmax(changed)[scored, scored + 1]
    assert found["perplexity"] == pytest.approx(np.exp(surprise.mean()), rel=1e-4)
    assert (tmp_path / "scores").stat().st_size == 24 * maths.sketch_dtype(2000).itemsize
    assert sum(runtime.computed for runtime in runtimes) == computed


def test_a_corpus_with_nothing_to_score_is_refused(tmp_path):
    windows = [Window(source=0, text="", tokens=[1, 2, 3], scored=[])]
    with pytest.raises(QuantmillError, match="no token to score"):
        scorer.score_reference([Table(np.zeros((4, 256)))], windows, tmp_path / "scores", 1)


@pytest.mark.parametrize("lanes", [1, 2])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, lanes):
    monkeypatch.setattr(scorer, "_SLICE_POSITIONS", 512)
    table, peaks = np.random.default_rng(0).standard_normal((4, 24)), []
    window = scorer.whole([[0, 1, 2, 3] * 128])[0]
    for count in (20, 120):
        scorer.score_reference([Table(table)], [window] * count, tmp_path / "scores", 1)
        tracemalloc.start()
        scorer.score_variant([Table(2 * table) for _ in range(lanes)], [window] * count, tmp_path / "scores", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 4 * 100 * 512  # One float32 for each further position would take this.


def tallied(klds, documents):
    tally = Tally()
    for own, document in zip(np.asarray(klds, float), documents, strict=True):
        tally.add(document, Scores(own, own > 0, own))
    return tally.figures()


def test_the_standard_error_counts_documents_and_not_their_windows():
    klds = np.repeat([[1.0] * 50, [3.0] * 50], 4, axis=0)
    assert tallied(klds, [0] * 4 + [5] * 4)["kld_stderr"] == pytest.approx(1)
    assert tallied(klds, range(8))["kld_stderr"] == pytest.approx(7**-0.5)
    assert tallied(klds, [0] * 8)["kld_stderr"] is None


@pytest.mark.parametrize("shape", [(1, 3), (600, 50)])
def test_the_quantiles_are_those_of_all_positions_and_the_sums_stay_few(shape):
    klds = np.random.default_rng(0).lognormal(-5, 3, shape)
    klds[:, 0] = 0
    found = tallied(klds, range(len(klds)))
    quantiles = [found[name] for name in ("kld_median", "kld_p99", "kld_p999")]
    assert quantiles == pytest.approx(np.quantile(klds, [0.5, 0.99, 0.999]), rel=2.1e-4)
    sums = found["by_document"]
    assert found["documents"] == len(klds) and len(sums.kld) == min(len(klds), MOST_SUMS)
    assert (sum(sums.kld), sum(sums.tokens)) == (pytest.approx(klds.sum()), klds.size)
    assert tallied(0 * klds, range(len(klds)))["kld_p999"] == 0


@pytest.mark.parametrize("vocab", [256, 1024, 32000, 262144])
def test_a_position_takes_at_most_a_tenth_of_a_full_table(vocab):
    assert maths.sketch_dtype(vocab).itemsize <= 2 * vocab / 10


def test_a_truncated_reference_and_broken_output_are_refused(tmp_path):
    table, windows = np.zeros((30, VOCAB)), scorer.whole([range(30)])
    scorer.score_reference([Table(table)], windows, tmp_path / "scores", 1)
    table[7, 7] = np.nan
    with pytest.raises(QuantmillError, match="not finite"):
        scorer.score_variant([Table(table)], windows, tmp_path / "scores", 1)
    (tmp_path / "scores").write_bytes((tmp_path / "scores").read_bytes()[:-8])
    with pytest.raises(QuantmillError, match="does not fit"):
        scorer.score_variant([Table(table)], windows, tmp_path / "scores", 1)


@pytest.mark.parametrize("count", [1, 3])
def test_the_reference_of_a_longer_or_shorter_corpus_is_refused(tmp_path, count):
    runtimes, windows = [Table(np.zeros((30, 256)))], scorer.whole([range(30)])
    scorer.score_reference(runtimes, windows * 2, tmp_path / "scores", 1)
    with pytest.raises(QuantmillError, match="does not fit"):
        scorer.score_variant(runtimes, windows * count, tmp_path / "scores", 1)
