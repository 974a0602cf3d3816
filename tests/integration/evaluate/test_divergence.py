import numpy as np
import pytest

from benchmarks.divergence import Comparison
from quantmill.errors import QuantmillError
from quantmill.evaluate import scoring
from quantmill.maths import divergence as maths
from support import tiny

VOCAB = 32000


class Table:
    """A runtime whose logits depend on the last token alone. It yields them in uneven batches."""

    vocab_size = VOCAB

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
    scoring.score_reference([Table(original)], windows.tolist(), tmp_path / "scores", 2)
    found = scoring.score_variant([Table(changed)], windows.tolist(), tmp_path / "scores", 2)

    log_p, log_q = (maths.log_softmax(table[windows[:, :-1]]) for table in (original, changed))
    exact = (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)
    assert found["tokens"] == 3 * 29
    assert found["kld"] == pytest.approx(exact.mean(), rel=0.03)
    assert found["top1"] == (log_p.argmax(axis=-1) == log_q.argmax(axis=-1)).mean()
    surprise = -np.take_along_axis(log_q, windows[:, 1:, None], -1)
    assert found["perplexity"] == pytest.approx(np.exp(surprise.mean()), rel=1e-4)

    itself = scoring.score_variant([Table(original)], windows.tolist(), tmp_path / "scores", 2)
    assert itself["kld"] < 1e-9 and itself["top1"] == 1


def test_the_standard_error_is_taken_over_windows():
    assert maths.mean_and_stderr(np.repeat([[1.0], [3.0]], 500, axis=1)) == (2, pytest.approx(1))
    assert maths.mean_and_stderr(np.ones((1, 10))) == (1, None)


@pytest.mark.parametrize("vocab", [256, 1024, 32000, 262144])
def test_a_position_takes_at_most_a_tenth_of_a_full_table(vocab):
    assert maths.sketch_dtype(vocab).itemsize <= 2 * vocab / 10


def test_a_truncated_reference_and_broken_output_are_refused(tmp_path):
    table, windows = np.zeros((30, VOCAB)), [list(range(30))]
    scoring.score_reference([Table(table)], windows, tmp_path / "scores", 1)
    table[7, 7] = np.nan
    with pytest.raises(QuantmillError, match="not finite"):
        scoring.score_variant([Table(table)], windows, tmp_path / "scores", 1)
    (tmp_path / "scores").write_bytes((tmp_path / "scores").read_bytes()[:-8])
    with pytest.raises(QuantmillError, match="does not fit"):
        scoring.score_variant([Table(table)], windows, tmp_path / "scores", 1)


def test_agreement_with_llama_perplexity(engine, bpe, tmp_path):
    reference = tiny.convert(engine, tiny.model(tmp_path / "m", bpe, initializer_range=0.1, tie_word_embeddings=True))
    (tmp_path / "text").write_text(tiny.prose(0, 200))
    comparison = Comparison(engine, tmp_path / "text", tmp_path, length=256, chunks=4)
    assert comparison.score_reference(reference) <= 0.1
    for kind in ("Q8_0", "Q4_0", "Q2_K"):
        engine.run("llama-quantize", reference, tmp_path / "variant.gguf", kind)
        ours, theirs = comparison.score(tmp_path / "variant.gguf")
        assert theirs["kld"] > 1e-4
        for figure in ("kld", "top1", "perplexity"):
            assert ours[figure] == pytest.approx(theirs[figure], rel=0.03), (kind, figure)
