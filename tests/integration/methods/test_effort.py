"""`effort: high` refits and trains tuned files of tiny models, which the real engine then runs."""

import itertools
import shutil

import numpy as np
import pytest
import torch

from quantmill import files
from quantmill.calibration import memory as calibration_memory
from quantmill.config.expansion import Target
from quantmill.corpus.windows import UNSCORED_START
from quantmill.methods.tuned import effort, effort_costs, memory, refit, trainable, training
from quantmill.methods.tuned.decoding import RoundedModel
from quantmill.methods.tuned.student import Student
from quantmill.methods.tuned.teacher import TeacherStates, write_states
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import shapes
from quantmill.quant import precision
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import strict_device, tiny
from support.marks import slow_except
from support.tuning import Tuner

SMALL = Target(bpw=2.8)
EVERY_TOKEN = {"num_local_experts": 2, "num_experts_per_tok": 2}  # No rounding can change this choice of experts.
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mixtral": EVERY_TOKEN,
    "gemma3_text": tiny.GEMMA,
    "gpt_oss": {**EVERY_TOKEN, "sliding_window": 16},
    "qwen3_next": tiny.HYBRID | {"num_experts": 2},
}


@pytest.fixture(scope="module")
def tuner(engine, tmp_path_factory, spm):
    return Tuner(engine, tiny.roughen(tiny.model(tmp_path_factory.mktemp("effort") / "m", spm)), 90)


def student_of(tuner, path, scratch, room_bytes=10**9):
    tensors = (gguf_files.tensors(tuner.engine, file) for file in (tuner.reference, path))
    return Student(RoundedModel(tuner.text.model(), *tensors), {(1, 64)}, scratch, room_bytes)


def engine_logits(tuner, path, tokens):
    with open_runtime(tuner.engine, path, length=len(tokens)) as runtime:
        return torch.from_numpy(np.concatenate([np.array(part) for part in runtime.logits(tokens)]))


def kld(expected, found):
    expected, found = (own[:, : found.shape[1]].detach().log_softmax(-1) for own in (expected, found))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize("kind", slow_except(ARCHITECTURES, "llama", "mixtral"))
def test_the_student_runs_as_the_engine_does_before_and_after_a_change(engine, tmp_path, spm, bpe, kind):
    vocabulary = bpe if kind in ("gpt_oss", "qwen3_next") else spm
    tuner = Tuner(engine, tiny.roughen(tiny.model(tmp_path / "m", vocabulary, kind, **ARCHITECTURES[kind])), 8)
    path, _ = tuner.make(Target(bpw=3.5), fold=True)
    student, tokens = student_of(tuner, path, tmp_path, room_bytes=10**5), tuner.held_out[0].tokens

    def logits():
        return student.logits(student.hidden_states(torch.tensor([tokens]))[0])

    original, rounded = (engine_logits(tuner, file, tokens) for file in (tuner.reference, path))
    assert kld(rounded, logits()) < 0.05 * kld(original, rounded)
    assert any("gate_inp" in tensor.stored.name for tensor in student.trained) == ("llama" != kind != "gemma3_text")
    with path.open("r+b") as file:
        for tensor in student.trained:
            tensor.changes.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
            tensor.apply()
            tensor.write(file)
    changed = engine_logits(tuner, path, tokens)
    assert kld(changed, logits()) < 0.05 * kld(changed, rounded)


def test_the_gradients_predict_what_a_change_does(tuner, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "halves", lambda _: False)
    student = student_of(tuner, tuner.make(Target(match="Q4_K_M"))[0], tmp_path)
    tokens = torch.tensor([tuner.windows[0].tokens])

    def loss(**options):
        return student.logits(student.hidden_states(tokens, **options)[0]).log_softmax(-1)[:, 5].sum()

    loss(recompute=True).backward()
    gradients = [tensor.take_gradient() for tensor in student.trained]
    assert any(gradient.shape[-1] == 2 for gradient in gradients)
    for tensor, gradient in zip(student.trained[:12], gradients, strict=False):
        losses = []
        for step in (0.004, -0.004, 0):
            tensor.changes.copy_(step * gradient.sign())
            tensor.apply()
            losses.append(loss().item())
        assert losses[0] - losses[1] == pytest.approx(0.008 * float(gradient.abs().sum()), rel=0.1), tensor.stored.name


def test_the_teacher_gives_the_references_logits(tuner, tmp_path, monkeypatch):
    monkeypatch.setattr("quantmill.methods.tuned.teacher.PART_TOKENS", 64 * 40)

    write_states(tuner.text, tmp_path)
    path, _ = tuner.make(SMALL, fold=True)
    student, states = student_of(tuner, path, tmp_path), TeacherStates(tmp_path, tuner.text.windows)
    for number in (0, 41, 89):
        original, rounded = (engine_logits(tuner, own, tuner.windows[number].tokens) for own in (tuner.reference, path))
        assert kld(original, student.original_logits(states.of(number))) < 0.01 * kld(original, rounded)


def test_each_stage_lowers_the_divergence_of_a_small_file(tuner, monkeypatch):
    monkeypatch.setattr(effort_costs, "_FEWEST_STEP_TOKENS", 256)  # This little text would give only three steps.
    normal = tuner.kld(tuner.make(Target(bpw=2.2))[0])
    assert tuner.kld(tuner.make(Target(bpw=2.2), effort="high")[0]) < 0.93 * normal, str(tuner.stages)
    assert [(stage.name, stage.tokens, stage.kept) for stage in tuner.stages] == [
        ("refit", 90 * 64, True),
        ("training", 90 * 64, True),
    ]


def test_a_mixture_of_experts_is_only_trained(engine, spm, tmp_path):
    tuner = Tuner(engine, tiny.model(tmp_path / "m", spm, "mixtral", num_hidden_layers=1, **EVERY_TOKEN), 8)
    tuner.make(Target(match="Q4_K_M"), effort="high")
    assert [stage.name for stage in tuner.stages] == ["training"]


def test_a_stage_that_does_harm_is_left_out(tuner, monkeypatch):
    normal = tuner.make(SMALL)[0].read_bytes()
    monkeypatch.setattr(refit.Refitter, "_step_length", lambda *_: -1.0)
    monkeypatch.setattr(trainable, "_UNIT_RATE", 2.0)
    assert tuner.make(SMALL, effort="high")[0].read_bytes() == normal
    assert [(stage.kept, {"even", "odd"} <= set(stage.worse)) for stage in tuner.stages] == [(False, True)] * 2


def test_one_worse_domain_is_found_behind_a_better_mean():
    random = np.random.default_rng(0)
    before = {domain: random.exponential(size=2000) for domain in ("chat", "code", "same")}
    factors = {"chat": 0.5, "code": 1.05, "same": 1.0}
    after = {name: klds * factors[name] * random.uniform(0.8, 1.2, 2000) for name, klds in before.items()}
    ratios, worse = effort.compare(before, after)
    assert worse == ["code"] and ratios == pytest.approx(factors, abs=0.015)


@pytest.mark.parametrize(("factor", "worse"), [(1.05, []), (1.2, [effort.FIRST_TOKENS])])
def test_first_tokens_may_get_only_a_little_worse(factor, worse):
    klds = np.random.default_rng(0).exponential(size=2000)
    assert effort.compare({effort.FIRST_TOKENS: klds}, {effort.FIRST_TOKENS: factor * klds})[1] == worse


def test_a_stopped_job_goes_on_where_it_was_and_gives_the_same_file(tuner, tmp_path, monkeypatch):
    path, allocation = tuner.make(SMALL, effort="high")
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    calls = []

    def stopping_once(owner, name):
        method, counter = getattr(owner, name), itertools.count()

        def stop(self, number, *arguments):
            calls.append((name, number))
            method(self, number, *arguments)
            if next(counter) == 1:
                raise KeyboardInterrupt

        monkeypatch.setattr(owner, name, stop)

    stopping_once(refit.Refitter, "_block")
    stopping_once(training.Trainer, "_step")
    job = tuner.effort(GgufWriter(tuner.engine, tuner.reference, tuner.statistics, allocation), tmp_path)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            job.write(tmp_path / "out.gguf", None)
    job.write(tmp_path / "out.gguf", None)
    assert calls == [("_block", at) for at in (0, 1, 1)] + [("_step", at) for at in (0, 1, 1, 2)]
    assert files.sha256(tmp_path / "out.gguf") == files.sha256(path)


def test_no_window_that_repeats_held_out_text_is_trained_on(tuner, tmp_path):
    job = tuner.effort(None, tmp_path)
    job.text = job.text._replace(windows=[tuner.held_out[0].tokens, *job.text.windows[:3]])
    assert sorted(job._order()) == [1, 2, 3]


def test_a_prompt_that_training_shares_is_not_held_out_text(tuner, tmp_path):
    path, allocation = tuner.make(SMALL)
    job = tuner.effort(GgufWriter(tuner.engine, tuner.reference, tuner.statistics, allocation), tmp_path)
    with_prompt = tuner.held_out[0].tokens[:30] + [7] * 34
    job.text = job.text._replace(windows=[with_prompt, *job.text.windows[:3]])
    found = job._klds(shutil.copy(path, tmp_path / "0.gguf"))
    assert len(found["odd"]) - len(found["even"]) == 30 - UNSCORED_START


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [("llama", {"intermediate_size": 2048}), ("llama", {"vocab_size": 16384}), ("mixtral", EVERY_TOKEN)],
    ids=["block", "head", "experts"],
)
def test_a_gpu_takes_about_the_planned_memory(engine, tmp_path, spm, monkeypatch, kind, keys):
    source = tiny.roughen(tiny.model(tmp_path / "m", spm, kind, num_hidden_layers=1, tie_word_embeddings=False, **keys))
    tuner = Tuner(engine, source, 8)
    tuner.calibrate(tuner.folder)
    monkeypatch.setattr(calibration_memory, "_BASE_BYTES", 0)  # These allowances would hide a model of this size.
    for device in ("cpu", "gpu"):
        monkeypatch.setitem(memory.BATCH_BYTES, device, 10**7)
    with strict_device.attached() as usage:
        tuner.make(Target(match="Q4_K_M"), effort="high")
    known = shapes.from_config(source / "config.json")
    planned_bytes = max(
        effort_costs.refit_footprint(known, 64).peak_bytes(7) if kind == "llama" else 0,
        effort_costs.plan_training(known, 64, 8 * 64, 10**12, gpu=True).peak_bytes,
    )
    assert 0.3 < usage.peak_bytes / planned_bytes < 1
