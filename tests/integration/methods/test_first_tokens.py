"""A tuned file holds up after a token that opens no calibration window, and is checked for that."""

import shutil
from dataclasses import replace
from statistics import geometric_mean

import gguf
import pytest
from torch.nn import functional

from quantmill.calibration.first_tokens import Openers
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import SWEEP
from quantmill.calibration.sweep import WINDOWS, Sweep
from quantmill.config.expansion import Keep, Target
from quantmill.methods.gguf_layout import prepare_calibration
from quantmill.runtimes.llamacpp import gguf_files
from support import tiny
from support.tuning import Tuner

TAB, RARE = 3 + ord("\t"), 3 + ord("%")  # The vocabulary's bytes follow its three special tokens.
UP = [Keep(pattern="blk.0.ffn_up", type="Q3_K")]


def without_bos(source):
    tiny.edit_json(source / "tokenizer_config.json", add_bos_token=False)
    return source


@pytest.fixture(scope="module")
def fragile(engine, spm, tmp_path_factory):
    """Two tokens that the text lacks are sinks in block 1. Each opens some gates of block 0, behind which its up
    projections are exactly zero, so that an error in those swamps its state."""
    source = without_bos(tiny.model(tmp_path_factory.mktemp("fragile") / "m", spm, attention_bias=True))
    with tiny.edited_weights(source) as tensors:
        embeddings = tensors["model.embed_tokens.weight"]
        gate, up, down = (tensors[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        tensors["model.layers.0.self_attn.o_proj.weight"].zero_()
        embeddings[:, :3], gate[:, :3], down[:3] = 0, 0, 0
        down[:, 48:] *= 0.1
        for channel, token in enumerate([TAB, RARE], start=1):
            embeddings[token, [0, channel]] = 0.5
            rows, direction = slice(24 * channel - 24, 24 * channel), functional.normalize(embeddings[token], dim=0)
            gate[rows, channel] = 2
            up[rows] -= (up[rows] @ direction)[:, None] * direction
        tensors["model.layers.1.self_attn.k_proj.weight"][31::64, 0] = 3
        tensors["model.layers.1.self_attn.q_proj.bias"][31::64] = 20
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 3
    return Tuner(engine, source)


def up_errors(tuner, path):
    """Return the squared error of the first up projection for each of the two fragile tokens."""
    exact, rounded = (
        {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
        for file in (tuner.reference, path)
    )
    errors = (rounded["blk.0.ffn_up.weight"] - exact["blk.0.ffn_up.weight"]) @ exact["token_embd.weight"][[TAB, RARE]].T
    return (errors**2).sum(0)


def leave_out_first_tokens(patch):
    choose = Openers.choose
    patch.setattr(Openers, "choose", lambda *arguments: replace(choose(*arguments), calibrated=[]))


@pytest.fixture(scope="module")
def unspared(fragile, tmp_path_factory):
    """Return the sweep and the errors of a file whose calibration left first tokens out."""
    sweep = Sweep.load(fragile.statistics.folder / SWEEP)
    with pytest.MonkeyPatch.context() as patch:
        leave_out_first_tokens(patch)
        patch.setattr(fragile, "folder", tmp_path_factory.mktemp("unspared") / "statistics")
        fragile.folder.mkdir()
        fragile.calibrate(fragile.folder)
        sweep.save(fragile.folder / SWEEP)
        path = fragile.make(Target(bpw=9), UP)[0]
        return fragile.sweep(path), up_errors(fragile, path)


def test_the_sweep_fails_a_file_on_a_usual_token_and_on_one_that_calibration_found_fragile(unspared):
    assert unspared[0].tokens == WINDOWS and sorted(unspared[0].failed) == ["\t", "%"]


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_fragile_first_tokens_are_spared(fragile, unspared, effort):
    path = fragile.make(Target(bpw=9), UP, effort=effort)[0]
    assert (up_errors(fragile, path) < 0.25 * unspared[1]).all()


@pytest.mark.slow
def test_sparing_them_costs_other_text_little(fragile, engine, tmp_path, monkeypatch):
    """The KLD differs by a quarter from one calibration to another, so several are averaged."""

    def typical_kld(name):
        sources = {count: shutil.copytree(fragile.source, tmp_path / f"{name}{count}") for count in (40, 48, 56, 64)}
        tuners = (Tuner(engine, source, count) for count, source in sources.items())
        return geometric_mean(tuner.kld(tuner.make(Target(bpw=9), UP)[0]) for tuner in tuners)

    spared = typical_kld("spared")
    leave_out_first_tokens(monkeypatch)
    assert spared < 1.2 * typical_kld("unspared")


def test_the_sweep_names_the_token_whose_embedding_is_damaged(fragile, engine):
    path = fragile.make(Target(bpw=9))[0]
    embeddings = next(tensor for tensor in gguf_files.tensors(engine, path) if tensor.name == "token_embd.weight")
    with path.open("r+b") as file:
        file.seek(embeddings.offset + TAB * embeddings.row_bytes)
        file.write(embeddings.read_bytes(500, 1))
    swept = fragile.sweep(path)
    assert swept.failed == [swept.worst_token] == ["\t"] and swept.worst_kld > 10 * swept.median_kld


def test_shares_pass_first_tokens_on(engine, spm, tmp_path):
    """With five blocks, first tokens stop inside the second of three shares."""
    tuner = Tuner(engine, without_bos(tiny.model(tmp_path / "m", spm, num_hidden_layers=5)), samples=8)
    shares, hidden, gradients = [BlockRange(number, 3) for number in range(4)], [None], [None]

    def run(name, method, *arguments):
        (folder := tmp_path / name).mkdir()
        found = prepare_calibration(engine, tuner.text, tuner.reference, folder)
        return getattr(found, method)(*arguments) or folder

    for share in shares[:3]:
        hidden.append(run(f"forwards-{share.name}", "pass_forwards", share, hidden[-1]))
    for share in reversed(shares):
        gradients.insert(0, run(f"backwards-{share.name}", "pass_backwards", share, hidden[share.number], gradients[0]))
    measured = [run(f"blocks-{n}", "run_blocks", shares[n], hidden[n], gradients[n + 1]) for n in range(3)]
    gathered, whole = (
        {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "stages"}
        for folder in (run("outer", "run_outer", hidden[3], gradients[0], measured), tuner.statistics.folder)
    )
    assert gathered == whole
    assert len(tuner.statistics.sinks("blk.2.ffn_down.weight", "cpu").vectors) > 32
    assert len(tuner.statistics.sinks("blk.3.ffn_down.weight", "cpu").vectors) < 4


def test_with_bos_no_first_token_is_calibrated_and_the_sweep_follows_it(engine, spm, tmp_path):
    tuner = Tuner(engine, tiny.model(tmp_path / "m", spm, num_hidden_layers=1), samples=8)
    assert len(tuner.statistics.sinks("blk.0.ffn_down.weight", "cpu").vectors) < 4
    windows = Sweep.load(tuner.folder / SWEEP).windows
    assert set(windows[:, 0]) == {1} and len(set(windows[:, 1])) == WINDOWS
    assert tuner.sweep(tuner.reference).worst_kld < 1e-3
