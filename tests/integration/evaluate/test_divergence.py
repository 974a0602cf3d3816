"""This compares quantmill's divergence with that of llama.cpp's own tool."""

import pytest

from benchmarks.divergence import Comparison
from support import tiny


@pytest.mark.slow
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
