"""Tuned files of tiny models, made and measured with the real engine."""

import gc
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from quantmill.calibration import sweep
from quantmill.calibration.gradients import Gradients
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import Statistics
from quantmill.config import gguf_types
from quantmill.config.expansion import Keep, Target
from quantmill.config.sizes import parse_bytes
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.methods import gguf_layout, stock
from quantmill.methods.gguf_layout import prepare_calibration
from quantmill.methods.tuned import budget, writer
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import shapes
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.model.walk import LayerWalk
from quantmill.quant import precision
from quantmill.quant.moments import Moments
from quantmill.runtimes.llamacpp import gguf_files, tools
from quantmill.workflow import lifecycle
from support import checkpoints, tiny
from support.marks import slow_except
from support.tuning import Tuner

NORMS = ["attn_norm", "ffn_norm"]
# The config of each, and where scales can be folded in its first block.
ARCHITECTURES = {
    "llama": ({"tie_word_embeddings": True}, [*NORMS, "ffn_up"]),
    "qwen3": ({"hidden_size": 96, "intermediate_size": 160, "tie_word_embeddings": True}, [*NORMS, "ffn_up"]),
    "qwen3_moe": (tiny.EXPERTS, [*NORMS, "ffn_up_exps"]),
    "gemma3_text": (tiny.GEMMA, [*NORMS, "ffn_up"]),
    # Its up projection is clamped and has a bias.
    "gpt_oss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
        ["attn_norm", "post_attention_norm"],
    ),
    "qwen3_next": (tiny.HYBRID, ["attn_norm", "post_attention_norm", "ffn_up_exps", "ffn_up_shexp"]),
}

DOWN = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def tuner(engine, tmp_path_factory, spm):
    return Tuner(engine, tiny.roughen(tiny.model(tmp_path_factory.mktemp("tuned") / "m", spm, num_hidden_layers=3)))


@pytest.fixture(scope="module")
def experts(engine, tmp_path_factory, spm):
    keys = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    return Tuner(engine, tiny.roughen(tiny.model(tmp_path_factory.mktemp("experts") / "m", spm, "mixtral", **keys)), 16)


def stock_file(tuner, kind):
    if not (matrix := tuner.source.with_name("imatrix.gguf")).exists():
        stock.importance_matrix(tuner.engine, tuner.reference, tuner.windows, None, matrix)
    tools.quantize(tuner.engine, tuner.reference, matrix, kind, path := matrix.with_name(f"{kind}.gguf"))
    return path


def read_all(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def contents(engine, path):
    return {t.name: (t.kind, t.read_bytes(0, t.matrices * t.rows)) for t in gguf_files.tensors(engine, path)}


@pytest.mark.parametrize("kind", slow_except(ARCHITECTURES, "llama"))
def test_a_tuned_file_is_closer_than_the_stock_file_of_its_size(engine, tmp_path, spm, bpe, kind):
    changes, folds = ARCHITECTURES[kind]
    source = tiny.model(tmp_path / "m", spm if kind in ("llama", "gemma3_text") else bpe, kind, **changes)
    if kind == "qwen3":  # its small models store their tied embeddings twice
        with tiny.edited_weights(source) as tensors:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tuner = Tuner(engine, tiny.roughen(source))
    (ours, allocation), theirs = tuner.make(Target(match="Q4_K_M")), stock_file(tuner, "Q4_K_M")
    assert 0.995 * theirs.stat().st_size <= ours.stat().st_size <= theirs.stat().st_size
    assert all(choice.measured for choice in allocation.tensors.values())
    assert not allocation.folds
    measured = tuner.kld(ours)
    assert measured < 0.7 * tuner.kld(theirs)
    predicted = sum(choice.predicted_kld[choice.type] for choice in allocation.tensors.values())
    # Rounding also changes which experts are chosen, which no gradient shows.
    assert 0.6 < measured / predicted < (1.6 if "exps" not in "".join(allocation.tensors) else 8)
    normal, high = tuner.token_klds(ours), tuner.token_klds(tuner.make(Target(match="Q4_K_M"), effort="high")[0])
    if "exps" in "".join(allocation.tensors):  # Those few tokens would decide a comparison of means by chance.
        assert high.median() < 1.1 * normal.median()
    else:
        assert high.mean() < normal.mean()
    folded, allocation = tuner.make(Target(match="Q4_K_M"), fold=True)
    assert {name.split(".")[2] for name in allocation.folds if name.startswith("blk.0.")} == set(folds)
    assert tuner.kld(folded) < 0.7 * tuner.kld(theirs)


@pytest.mark.parametrize("kind", ["Q2_K", "IQ2_XS", "IQ4_XS", "Q4_0", "Q8_0"])
def test_a_match_is_no_larger_than_the_real_stock_file(tuner, kind):
    (ours, allocation), theirs = tuner.make(Target(match=kind)), stock_file(tuner, kind)
    assert 0.995 * theirs.stat().st_size <= ours.stat().st_size <= theirs.stat().st_size
    assert tuner.kld(ours) < tuner.kld(theirs)
    if kind == "IQ2_XS":
        assert any(choice.type in gguf_types.CODEBOOK_TYPES for choice in allocation.tensors.values())


def test_bits_and_sizes_are_met_from_below(engine, tuner):
    assert 0.995 * 3.5 <= verify.read_back(engine, tuner.make(Target(bpw=3.5))[0], "tuned", recipe=False).bpw <= 3.5
    assert 995_000 <= tuner.make(Target(size_bytes=10**6))[0].stat().st_size <= 10**6
    assert {choice.type for choice in tuner.make(Target(bpw=12.0))[1].tensors.values()} == {"Q8_0"}


def test_an_impossible_target_is_refused_with_the_smallest_size(tuner):
    with pytest.raises(QuantmillError, match="1 bpw is too small") as caught:
        tuner.make(Target(bpw=1.0))
    smallest = int(re.search(r"(\d+) bytes", str(caught.value))[1])
    assert tuner.make(Target(size_bytes=smallest))[0].stat().st_size == smallest
    with pytest.raises(QuantmillError, match="is too small"):
        tuner.make(Target(size_bytes=smallest - 1))


def test_kept_tensors_are_pinned(engine, tuner):
    keep = [
        Keep(pattern="output", type=None),
        Keep(pattern="blk.0.ffn_down", type=None),
        Keep(pattern="attn_*", type="Q5_0"),
    ]
    ours, reference = contents(engine, tuner.make(Target(bpw=6.5), keep)[0]), contents(engine, tuner.reference)
    assert {name for name, (kind, _) in ours.items() if kind == "BF16"} == {"output.weight", "blk.0.ffn_down.weight"}
    assert all(ours[name] == reference[name] for name in ("output.weight", "blk.0.ffn_down.weight"))
    assert {kind for name, (kind, _) in ours.items() if ".attn_" in name} == {"Q5_0", "F32"}
    with pytest.raises(QuantmillError, match=r'"token_embed" matches no tensor; did you mean token_embd\?'):
        tuner.make(Target(bpw=6.0), [Keep(pattern="token_embed", type=None)])


def test_folding_helps_and_can_be_turned_off(engine, tuner):
    norm, figures = "blk.0.attn_norm.weight", {}
    for fold in (True, False):
        path, _ = tuner.make(Target(bpw=4.0), fold=fold)
        figures[fold] = tuner.kld(path)
        assert (contents(engine, path)[norm] != contents(engine, tuner.reference)[norm]) == fold
    assert figures[True] < figures[False]


def test_plain_rounding_is_used_and_reported_where_it_wins_or_nothing_was_measured(engine, tuner, tmp_path):
    statistics, beaten, unseen = tuner.statistics, "blk.1.attn_v.weight", "blk.2.attn_k.weight"
    wanted = budget.resolve(engine, tuner.reference, Target(bpw=4.5), [Keep(pattern="attn_v", type="Q4_K")])

    def make():
        allocation = allocate(wanted, statistics, fold=True)
        GgufWriter(engine, tuner.reference, statistics, allocation).write(tmp_path / "t.gguf")
        return allocation.tensors, contents(engine, tmp_path / "t.gguf")[beaten]

    before, compensated = make()
    found = statistics.tensors[beaten]
    statistics.tensors[beaten] = replace(found, losses={kind: pair[::-1] for kind, pair in found.losses.items()})
    del statistics.tensors[unseen]
    after, plain = make()
    assert before[beaten].rounding == "compensated" and plain != compensated
    assert after[beaten].rounding == "plain" and "held-out" in after[beaten].reason
    assert after[unseen].rounding == "plain" and not after[unseen].measured
    assert tuner.kld(tmp_path / "t.gguf") < tuner.kld(stock_file(tuner, "Q4_K_S"))


def test_the_values_of_an_attention_sink_are_kept(engine, tmp_path, spm, monkeypatch):
    source = tiny.model(tmp_path / "m", spm, attention_bias=True, num_hidden_layers=1)
    with tiny.edited_weights(source) as tensors:  # BOS alone has this channel, and every query asks for it.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][1, 0] = 10
        tensors["model.layers.0.self_attn.k_proj.weight"][31::64, 0] = 0.2
        tensors["model.layers.0.self_attn.q_proj.bias"][31::64] = 20
    tuner, values = Tuner(engine, source), "blk.0.attn_v.weight"
    for window in tuner.windows:
        window.tokens[0] = 1

    def error(effort):
        """Return the error of the sink's values, as a share of them."""
        path, _ = tuner.make(Target(bpw=6), [Keep(pattern="attn_v", type="IQ3_XXS")], effort=effort)
        columns = []
        for file in (tuner.reference, path):
            read = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
            columns.append(read[values] @ (read["blk.0.attn_norm.weight"] * read["token_embd.weight"][1]))
        return np.linalg.norm(columns[1] - columns[0]) / np.linalg.norm(columns[0])

    def gptq_error(folder):
        checkpoints.builder_for(source, {"method": "gptq"}, statistics=tuner.statistics).quantize(folder)
        before, after, layer = Checkpoint(source), Checkpoint(folder), "model.layers.0."
        sink = before.plain(layer + "input_layernorm.weight") * before.plain("model.embed_tokens.weight")[1]
        old, new = (each.plain(layer + "self_attn.v_proj.weight").float() for each in (before, after))
        return float(((new - old) @ sink.float()).norm())

    errors = [error("normal"), error("high")]
    assert tuner.statistics.sinks(values, "cpu").share > 1 > 10 * tuner.statistics.sinks(DOWN, "cpu").share
    gptq = gptq_error(tmp_path / "with")
    shutil.rmtree(tuner.folder)
    monkeypatch.setattr(Moments, "add_sinks", lambda *_: None)
    assert max(errors) < 0.5 * error("normal")
    assert gptq < 0.7 * gptq_error(tmp_path / "without")


def test_the_statistics_of_a_gguf_serve_a_safetensors_variant_as_those_of_its_parameters_do(tuner, tmp_path):
    """The converter reorders the rows of a Llama's queries, so their factor must be put back in order."""
    windows, query = [window.tokens for window in tuner.windows], "model.layers.1.self_attn.q_proj.weight"
    shared, own = tuner.statistics, checkpoints.calibrate(tuner.source, tmp_path / "own", windows)
    assert shared.covering(query) == ["blk.1.attn_q.weight"] and own.covering(query) == [query]
    assert shared.tensors["blk.1.attn_q.weight"].reordered
    ours, theirs = (found.parameter_outputs(query, "cpu") for found in (shared, own))
    assert (ours.order == theirs.order).float().mean() > 0.9
    entry = {"method": "gptq", "symmetric": False}
    klds = [
        checkpoints.make(tuner.source, tmp_path / name, entry, statistics=found, probe=tuner.held_out[0].tokens)[1]
        for name, found in {"shared": shared, "alone": own}.items()
    ]
    assert klds[0] == pytest.approx(klds[1], rel=0.25)


def test_no_gradient_starts_at_the_first_token_of_a_window(engine, tuner, tmp_path):
    found = prepare_calibration(engine, tuner.text, tuner.reference, tmp_path)
    hidden = shutil.copy(found.pass_forwards(BlockRange(0, 1), None), tmp_path / "hidden")
    stored = bytearray(found.pass_backwards(BlockRange(1, 1), hidden, None).read_bytes())
    gradients = torch.frombuffer(stored, dtype=torch.bfloat16).view(found.held_out_tokens // 64, 64, -1)
    assert (gradients == 0).all(2).all(0).nonzero().flatten().tolist() == [0]


def test_a_tensor_with_unreached_experts_is_raised_if_the_rest_can_pay(engine, tuner):
    wanted = budget.resolve(engine, tuner.reference, Target(bpw=3.6), [])

    def allocate_with(blind):
        statistics = Statistics.load(tuner.statistics.folder)
        statistics.tensors |= {name: replace(statistics.tensors[name], unreached=[0]) for name in blind}
        tensors = allocate(wanted, statistics, fold=True).tensors
        sizes = {name: wanted.options[name][choice.type] for name, choice in tensors.items()}
        assert sum(sizes.values()) <= wanted.most_bytes
        bits = {name: 8 * size / wanted.elements[name] for name, size in sizes.items()}
        return bits, [name for name, choice in tensors.items() if choice.raised]

    free, raised = allocate_with([])
    low = min((name for name in free if free[name] < 4), key=wanted.elements.get)
    assert not raised
    bits, raised = allocate_with([low])
    assert raised == [low] and bits[low] >= 4
    assert allocate_with(free) == (free, [])


@pytest.mark.slow
def test_experts_that_are_never_reached_are_reported(engine, tmp_path, bpe, monkeypatch):
    source = tiny.roughen(tiny.model(tmp_path / "m", bpe, "gpt_oss", **ARCHITECTURES["gpt_oss"][0]))
    with tiny.edited_weights(source) as tensors:
        tensors["model.layers.1.mlp.router.bias"][2] = -1000
    tuner = Tuner(engine, source, samples=16)
    stock_kld = tuner.kld(stock_file(tuner, "Q4_K_M"))
    for folder, most_elements in {"separate": 2**28, "pooled": 0}.items():
        monkeypatch.setattr(shapes, "_MOST_EXPERT_ELEMENTS", most_elements)
        tuner.folder = tmp_path / folder
        path, allocation = tuner.make(Target(match="Q4_K_M"))
        unreached = {name: own for name, choice in allocation.tensors.items() if (own := choice.unreached_experts)}
        assert unreached == {f"blk.1.ffn_{role}_exps.weight": [2] for role in ("gate", "up", "down")}
        assert tuner.kld(path) < stock_kld


def test_a_stopped_walk_resumes_holding_one_block_at_a_time(tuner, tmp_path, monkeypatch):
    run, blocks, stop_at = LayerWalk.run, [], []

    def watched(walk, block, hidden):
        held = [name for name in ["", *walk.blocks] if not next(iter(walk.model.parameters(name).values())).is_meta]
        assert held == [block]
        visit = (int(block[-1]), hidden.requires_grad)
        if visit in stop_at:
            raise KeyboardInterrupt
        if hidden.shape[1] != sweep.LENGTH:  # The last stage, which is the sweep, runs every block.
            blocks.append(visit[0])
        return run(walk, block, hidden)

    expected = tuner.statistics.folder
    monkeypatch.setattr(LayerWalk, "run", watched)
    for stop, visited in [((2, False), {0, 1}), ((1, True), {2, 1}), (None, {1, 0})]:
        blocks[:], stop_at[:] = [], [stop]
        with pytest.raises(KeyboardInterrupt) if stop else nullcontext():
            tuner.calibrate(tmp_path)
        assert set(blocks) == visited
    assert read_all(tmp_path) == read_all(expected)


def test_a_walk_of_another_version_starts_again_and_leaves_nothing_in_memory(tuner, tmp_path, capsys):
    def alive():
        gc.collect()
        return sum(type(found) is Gradients for found in gc.get_objects())

    expected, before = tuner.statistics.folder, alive()
    (tmp_path / "scratch").mkdir()  # The first release left this after its last forward stage.
    (tmp_path / "scratch/seen-2").write_bytes(b"cquantmill.methods.tuned.observing\nInputs\n.")
    (tmp_path / "stages").write_text("5")
    tuner.calibrate(tmp_path)
    assert "starts again" in capsys.readouterr().err
    assert read_all(tmp_path) == read_all(expected)
    assert alive() <= before


def test_too_little_memory_is_refused_by_the_plan_and_the_job_with_one_figure_that_works(tuner, here):
    with pytest.raises(QuantmillError, match="max_memory: one block") as caught:
        tuner.calibrate(here / "statistics", max_memory_bytes=10**8)
    least = re.search(r"[\d.]+ GB", str(caught.value))[0]
    config = {"models": [str(tuner.source)], "variants": [{"method": "tuned", "bpw": 4, "max_memory": "100MB"}]}
    corpus = {"sources": [{"builtin": "code"}], "samples": len(tuner.windows), "length": 64}
    with pytest.raises(QuantmillError, match=f"at least {least} in its calibrate job"):
        lifecycle.make_plan([], config | {"corpora": {"own": corpus}, "calibration": "own"})
    tuner.calibrate(here / "statistics", max_memory_bytes=parse_bytes(least))
    assert Statistics.load(here / "statistics").tensors.keys() == tuner.statistics.tensors.keys()


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_each_device_predicts_what_the_usual_one_does(tuner, tmp_path, monkeypatch, device):
    usual = tuner.statistics
    monkeypatch.setattr(precision, "usual_device", lambda: device)
    assert tuner.calibrate(tmp_path).device == device
    for name, found in Statistics.load(tmp_path).tensors.items():
        assert usual.tensors[name].losses["Q4_K"] == pytest.approx(found.losses["Q4_K"], rel=0.3)


@pytest.mark.parametrize("device", tiny.DEVICES[1:])
@pytest.mark.parametrize(("kind", "effort"), [("IQ2_XS", "normal"), ("Q4_K_M", "high")])
def test_a_gpu_rounds_a_mixture_of_experts_as_well_as_a_cpu(experts, monkeypatch, device, device_usage, kind, effort):
    klds = []
    for where in ("cpu", device):
        for module in (precision, writer):
            monkeypatch.setattr(module, "usual_device", lambda where=where: where)
        path, allocation = experts.make(Target(match=kind), effort=effort)
        klds.append(experts.kld(path))
    assert klds[1] == pytest.approx(klds[0], rel=0.25) and (device_usage is None or device_usage.flops)
    assert effort == "high" or any(choice.type in gguf_types.CODEBOOK_TYPES for choice in allocation.tensors.values())


def test_weights_that_are_not_finite_are_named(tuner, tmp_path, monkeypatch):
    source = shutil.copytree(tuner.source, tmp_path / "m")
    with tiny.edited_weights(source) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.inf
    monkeypatch.setattr(tuner, "source", source)
    with pytest.raises(QuantmillError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN or infinite"):
        tuner.calibrate(tmp_path / "statistics")


def test_blocks_that_take_more_than_hidden_states_are_refused(llama):
    model = StreamedModel(llama, device="cpu")
    forward = model.module.model.forward
    model.module.model.forward = lambda input_ids, **options: forward(input_ids, routes=input_ids, **options)
    with pytest.raises(QuantmillError, match="cannot be run one block at a time"):
        LayerWalk(model, [])


def test_tensors_are_matched_by_their_values(tmp_path):
    parameters = {"other": torch.randn(2, 48, 80), "fused": torch.randn(2, 48, 80)}
    rows, columns = torch.randperm(80)[:40], torch.randperm(48)
    stored = parameters["fused"].mT[:, rows][:, :, columns].contiguous()
    (tmp_path / "t").write_bytes(stored.numpy().tobytes() + (2 * stored).numpy().tobytes())
    tensors = [
        StoredTensor(tmp_path / "t", f"t{i}", "F32", 2, 40, 48, i * stored.nbytes, stored.nbytes) for i in range(2)
    ]
    (found,) = gguf_layout.match(tensors, parameters)
    assert found.name == "t0" and torch.equal(found.weights(parameters), stored)


def test_bfloat16_products_give_nearly_the_same_outputs_and_gradients(llama, monkeypatch):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda device: True)
    model = StreamedModel(llama, device="cpu", exact=False)
    walk, hidden = LayerWalk(model, [(2, 200)]), torch.randn(2, 200, 256, generator=torch.Generator().manual_seed(0))
    block, found = walk.blocks[0], []
    with model.holding(block):
        for mode in (nullcontext(), Bfloat16Matmuls(model.parameters(block))):
            with mode:
                added = walk.run(block, leaf := hidden.clone().requires_grad_()) - leaf
            found.append((added.detach(), torch.autograd.grad(added, leaf, hidden)[0]))
    exact, halved = found
    for ours, theirs in zip(halved, exact, strict=True):
        assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.02
