import numpy as np
import pytest

from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer
from quantmill.maths import divergence as maths
from quantmill.runtimes.runtime import Runtime

VOCAB = 32000


class Table:
    """A runtime whose logits depend on the last token alone. It yields them in uneven batches."""

    vocab_size, walks, logits_of = VOCAB, False, Runtime.logits_of

    def __init__(self, logits):
        self.table = logits.astype(np.float32)

    def logits(self, tokens):
        yield from np.split(self.table[tokens], [5, 18])


@pytest.mark.parametrize("sharpness", [0.3, 2.0, 8.0])
@pytest.mark.parametrize("noise", [0.02, 0.7])
def test_the_figures_are_those_of_the_full_distributions(tmp_path, sharpness, noise):
    random = np.random.default_rng(0)
    original = sharpness * random.standard_normal((90, VOCAB))
    changed = original + noise * random.standard_normal(original.shape)
    windows = random.permutation(90).reshape(3, 30)
    scorer.score_reference([Table(original)], windows.tolist(), tmp_path / "scores", 2)
    found = scorer.score_variant([Table(changed)], windows.tolist(), tmp_path / "scores", 2)

    log_p, log_q = (maths.log_softmax(table[windows[:, :-1]]) for table in (original, changed))
    exact = (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)
    assert found["tokens"] == 3 * 29
    assert found["kld"] == pytest.approx(exact.mean(), rel=0.03)
    assert found["top1"] == (log_p.argmax(axis=-1) == log_q.argmax(axis=-1)).mean()
    surprise = -np.take_along_axis(log_q, windows[:, 1:, None], -1)
    assert found["perplexity"] == pytest.approx(np.exp(surprise.mean()), rel=1e-4)

    itself = scorer.score_variant([Table(original)], windows.tolist(), tmp_path / "scores", 2)
    assert itself["kld"] < 1e-9 and itself["top1"] == 1


def test_the_standard_error_is_taken_over_windows():
    assert maths.mean_and_stderr(np.repeat([[1.0], [3.0]], 500, axis=1)) == (2, pytest.approx(1))
    assert maths.mean_and_stderr(np.ones((1, 10))) == (1, None)


def test_more_windows_of_the_same_documents_do_not_shrink_the_error():
    values = np.repeat([[1.0], [3.0]], 4, axis=0)
    assert maths.mean_and_stderr(values, [0] * 4 + [5] * 4) == (2, pytest.approx(1))
    assert maths.mean_and_stderr(values) == (2, pytest.approx(7**-0.5))
    assert maths.mean_and_stderr(values, [0] * 8) == (2, None)


@pytest.mark.parametrize("vocab", [256, 1024, 32000, 262144])
def test_a_position_takes_at_most_a_tenth_of_a_full_table(vocab):
    assert maths.sketch_dtype(vocab).itemsize <= 2 * vocab / 10


def test_a_truncated_reference_and_broken_output_are_refused(tmp_path):
    table, windows = np.zeros((30, VOCAB)), [list(range(30))]
    scorer.score_reference([Table(table)], windows, tmp_path / "scores", 1)
    table[7, 7] = np.nan
    with pytest.raises(QuantmillError, match="not finite"):
        scorer.score_variant([Table(table)], windows, tmp_path / "scores", 1)
    (tmp_path / "scores").write_bytes((tmp_path / "scores").read_bytes()[:-8])
    with pytest.raises(QuantmillError, match="does not fit"):
        scorer.score_variant([Table(table)], windows, tmp_path / "scores", 1)
