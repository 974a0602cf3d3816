"""The built-in sources give the standard library's text, and what a model writes on the real engine."""

import numpy as np
import pytest

from quantmill.config.corpora import Corpus
from quantmill.corpus import builtin, generate
from quantmill.model import tokenizer
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import tiny
from support.project import QuickProject, small_config


def test_the_builtin_splits_share_no_text():
    def long_lines(split):
        texts = [document["text"] for kind in ("code", "docs") for document in builtin.read(kind, split, 4000)]
        return {line.strip() for text in texts for line in text.splitlines() if len(line.strip()) > 60}

    train, test = long_lines("train"), long_lines("test")
    assert len(test) > 2000 and len(train & test) < 0.02 * len(test)


def written(runtime, encoder, sequences, least_batch=0, source=None, **keys):
    source = {"builtin": "generated"} | (source or {})
    corpus = Corpus.model_validate({"sources": [source], "samples": 6, "length": 96} | keys)
    drafts = generate.drafts(corpus, 0, corpus.samples, corpus.length, encoder)
    generate.write(runtime, drafts, sequences, least_batch)
    return drafts


def test_generated_windows_are_seeded_and_follow_the_model(engine, llama, llama_gguf, monkeypatch):
    with_bos = tokenizer.load(tiny.pinned(llama), "tiny")
    with open_runtime(engine, llama_gguf, length=256, sequences=8) as runtime:
        first, again, other = ([d.tokens for d in written(runtime, with_bos, 4, seed=seed)] for seed in (0, 0, 1))
        assert first == again != other
        for window in first:
            assert len(window) == 96 and window[0] == 1 and window.count(1) == 1

        # With only the likeliest token left, each written one must be what the model predicts for its window alone,
        # although sequences were refilled, and idle ones ran beside it.
        monkeypatch.setattr(generate, "_MIN_P", 1)
        for least_batch in (0, 8):
            for draft in written(runtime, with_bos, 4, least_batch, score="replies", length=256):
                logits = np.concatenate(list(runtime.logits(draft.tokens)))
                logits[:, 1] = -np.inf
                places = [at for start, stop in draft.replies for at in range(start, stop)]
                assert 0 < len(places) <= 32
                assert all(logits[at - 1, draft.tokens[at]] > logits[at - 1].max() - 0.1 for at in places)


@pytest.mark.slow
def test_a_long_text_is_written_by_a_temporary_copy_at_8_bits(spm, tmp_path):
    """The model has experts, so that the packaged engine's BLAS does not make the reference the faster file."""
    config = small_config(tiny.model(tmp_path / "m", spm, "mixtral", num_hidden_layers=1, num_local_experts=2))
    config["corpora"] = {
        name: {"sources": [{"builtin": "generated"}], "samples": samples, "length": 64}
        for name, samples in {"calibration": 128, "text": 2}.items()
    }
    config["variants"] = [{"method": "stock", "type": "Q4_0"}]
    project = QuickProject(tmp_path / "project", config)
    project.run("--until", "corpus")
    logs = {path.stem: path.read_text() for path in project.folder.glob("results/logs/corpus/m/*.log")}
    assert "writer.gguf" in logs["calibration"] and "writer.gguf" not in logs["text"]
    assert not list(project.folder.rglob("writer.gguf"))
