"""Pruning ranks experts by what they add, cuts all that goes by expert, and is measured against the whole model."""

import json

import pytest
import torch
import transformers
from gguf import GGUFReader

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from quantmill.model import experts
from quantmill.model.streamed import StreamedModel
from quantmill.records.jobs import Manifest
from quantmill.release import config_subset
from quantmill.sources.transforms import reap
from quantmill.workflow import lifecycle
from support import tiny
from support.architectures import CONFIGS
from support.project import QuickProject, small_config

WINDOWS = torch.randint(3, 1000, (2, 48), generator=torch.Generator().manual_seed(0)).tolist()
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
GROUPED = {key: value for key, value in CONFIGS["deepseek_v3"].items() if key != "model_type"}
GROUPED |= {"num_hidden_layers": 2, "n_routed_experts": 8, "n_group": 2, "topk_group": 2}
KINDS = {"mixtral": LOCAL, "granitemoe": LOCAL, "gpt_oss": LOCAL, "deepseek_v3": GROUPED}


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_saliency_is_the_mean_of_gate_weight_times_output_norm(spm, tmp_path, device):
    source, seen = tiny.model(tmp_path / "m", spm, "mixtral", torch.float32, num_hidden_layers=1, **LOCAL), []
    (found,) = reap.measure(StreamedModel(source, device=device), WINDOWS, tmp_path).values()
    module = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    (stack := module.model.layers[0].mlp.experts).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    module(torch.tensor(WINDOWS))
    hidden, chosen, weights = seen
    for expert in range(4):
        tokens, slots = torch.where(chosen == expert)
        gate, up = (hidden[tokens] @ stack.gate_up_proj[expert].T).chunk(2, -1)
        norms = (stack.act_fn(gate) * up @ stack.down_proj[expert].T).norm(dim=-1)
        assert found.tokens[expert] == pytest.approx(len(tokens), abs=2)
        assert found.saliency[expert] == pytest.approx(float((weights[tokens, slots] * norms).mean()), rel=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_the_pruned_model_has_the_chosen_rows_of_all_that_goes_by_expert(spm, tmp_path, kind):
    source = tiny.model(tmp_path / "m", spm, kind, torch.float32, **KINDS[kind])
    with tiny.edited_weights(source) as tensors:
        tensors |= {name: 0.01 * torch.randn_like(tensor) for name, tensor in tensors.items() if name.endswith("bias")}
    model, config = StreamedModel(source, device="cpu"), json.loads((source / "config.json").read_text())
    left, groups = experts.kept(config, 0.25), experts.groups(config)
    kept = {
        name: reap.choose(used.saliency, left, groups) for name, used in reap.measure(model, WINDOWS, tmp_path).items()
    }
    reap.write(model, kept, tmp_path / "pruned", trust_remote_code=False)
    load = transformers.AutoModelForCausalLM.from_pretrained
    (pruned, report), whole = load(tmp_path / "pruned", output_loading_info=True), load(source).state_dict()
    assert not any(report.values()) and pruned(torch.tensor(WINDOWS)).logits.isfinite().all()
    for name, tensor in pruned.state_dict().items():
        is_cut = any(part in name for part in (".experts.", ".gate.", ".router."))
        assert torch.equal(tensor, whole[name][kept[".".join(name.split(".")[:3])]] if is_cut else whole[name]), name


def test_each_group_loses_its_own_worst():
    assert reap.choose([9, 8, 7, 6, 1, 4, 3, 2], 6, 2) == [0, 1, 2, 5, 6, 7]


@pytest.mark.parametrize(
    ("keys", "share", "message"),
    [({}, 0.25, "has no experts"), (LOCAL, 0.75, "leave 1 of 4.*from 0.25 to 0.5"), (LOCAL, 0.01, "leave 4 of 4")],
)
def test_a_share_that_cannot_be_pruned_is_refused_by_the_plan(here, spm, keys, share, message):
    tiny.model(here / "m", spm, "mixtral" if keys else "llama", **keys)
    with pytest.raises(QuantmillError, match=rf"variants\[0\].*prune_experts: .*{message}"):
        lifecycle.make_plan([], {"models": ["./m"], "variants": [{"method": "int8", "prune_experts": share}]})


@pytest.mark.slow
def test_any_variant_is_pruned_and_measured_against_the_whole_model(spm, tmp_path):
    source = tiny.model(tmp_path / "m", spm, "mixtral", num_hidden_layers=1, **LOCAL | {"intermediate_size": 256})
    variants = [{"method": "stock", "type": "Q6_K", "prune_experts": [0, 0.25]}]
    variants += [{"method": "tuned", "bpw": 8, "prune_experts": 0.25}, {"method": "int8", "prune_experts": 0.25}]
    project = QuickProject(tmp_path / "run", small_config(source, variants))
    planned = {
        file["name"]: file["bytes"] for file in json.loads(project.command("quantmill", "plan", "--json"))["files"]
    }
    assert {"imatrix/m/calibration", "imatrix/m/calibration@calibration@3"} <= project.run()
    whole, *pruned = (project.rows[name] for name in ("Q6_K", "reap25-Q6_K", "reap25-tuned-8bpw", "reap25-int8"))
    for row in pruned:
        assert row["pruned_experts"] == {"kept": 3, "of": 4, "calibration": "calibration"}
        assert "pruned" in [flag["code"] for flag in row["flags"]]
        assert row["divergence"]["text"]["kld"] > 5 * whole["divergence"]["text"]["kld"]
        assert row["divergence"]["text"]["kld"] == pytest.approx(pruned[0]["divergence"]["text"]["kld"], rel=0.2)
    saved_bytes = whole["bytes"] - pruned[0]["bytes"]
    assert planned["Q6_K"] - planned["reap25-Q6_K"] == pytest.approx(saved_bytes, rel=0.01)
    held = [row["fit"][0]["devices"][0]["weight_bytes"] for row in (whole, pruned[0])]
    assert held[0] - held[1] == pytest.approx(saved_bytes, rel=0.01) and saved_bytes > 150_000


@pytest.fixture(scope="module")
def choosing(spm, tmp_path_factory):
    """Three of the four experts are used. So the first loss is free, and a second costs more than its bits give."""
    top = tmp_path_factory.mktemp("choosing")
    narrow = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 992}  # It is quicker.
    source = tiny.model(top / "m", spm, "mixtral", num_hidden_layers=1, **LOCAL | narrow)
    with tiny.edited_weights(source) as tensors:
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings.mul_(128).round_().div_(128)[:, ::32] = 127 / 128  # Q8_0 holds these exactly.
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 0.02  # Then a token's own embedding chooses its experts.
        router = next(tensor for name, tensor in tensors.items() if name.endswith("gate.weight"))
        router[:, ::32] = torch.tensor([[0], [0], [0], [-2.5]])
    variants = [{"method": "tuned", "size": "600kB", "prune_if_better": [0.25, 0.5], "max_memory": "3GB"}]
    variants += [{"method": "stock", "type": "Q4_K_M", "imatrix": "shared", "prune_experts": [0, 0.25]}]
    project = QuickProject(top / "run", small_config(source, variants, publish={"owner": "me"}))
    project.run()
    return project


@pytest.mark.slow
def test_a_size_target_keeps_the_one_file_that_measures_best(choosing):
    row = choosing.rows["tuned-600kB-best"]
    assert [name for name in choosing.rows if "tuned" in name] == [row["name"]] and row["status"] == "ok"
    klds = {(each["pruned_experts"] or {"kept": 4})["kept"]: each["kld"] for each in row["tuning"]["candidates"]}
    assert klds[3] < min(klds[4], klds[2]) and row["pruned_experts"]["kept"] == 3
    assert {each["corpus"] for each in row["tuning"]["candidates"]} == {row["pruned_experts"]["calibration"]}
    assert row["divergence"]["text"]["kld"] != klds[3] and row["bytes"] == pytest.approx(6e5, rel=0.02)
    assert {"chosen", "pruned"} <= {flag["code"] for flag in row["flags"]} and row["fit"]
    assert (choosing.folder / "results/release/m-tuned-GGUF" / row["published"]["path"]).stat().st_size == row["bytes"]


@pytest.mark.slow
def test_the_other_candidates_are_intermediates_within_the_memory_limit(choosing, tmp_path, monkeypatch):
    copy = choosing.copy(tmp_path / "copy")
    monkeypatch.chdir(copy.folder)
    manifest = Manifest.load()
    limits = [manifest.max_memory_bytes(spec.link) for spec in manifest.jobs if spec.step in ("calibrate", "tuned")]
    assert limits == [3 * 10**9] * 6
    copy.command("quantmill", "prune", "--yes")
    assert not list(copy.folder.glob("results/models/m/tuned/*")) and copy.run() <= {"catalog", "release"}
    alone = config_file.parse(
        config_subset.narrow(manifest.parsed_config(), config_subset.Subset([], ["tuned-600kB-best"], False))
    )
    assert alone.evaluate.divergence == [] and alone.models[0].variants[0].prune_if_better == [0.25, 0.5]


@pytest.mark.slow
def test_a_pruned_file_s_shared_matrix_is_of_the_pruned_model(choosing):
    def counts(name):
        tensors = GGUFReader(choosing.folder / f"results/models/m/imatrix/shared/{name}.gguf").tensors
        return next(each.data.ravel().tolist() for each in tensors if each.name == "blk.0.ffn_down_exps.weight.counts")

    whole, pruned = counts("calibration"), counts("calibration@calibration@3")
    assert whole == pytest.approx([*pruned, 0], abs=8) and sum(pruned) == 2 * 16 * 64
    klds = [choosing.rows[name]["divergence"]["text"]["kld"] for name in ("Q4_K_M", "reap25-Q4_K_M")]
    assert klds[1] == pytest.approx(klds[0], rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bpw": 4}, "use size or fit"),
        ({"size": "1MB", "prune_experts": 0.25}, "remove one of the two"),
        ({"size": "1MB", "prune_if_better": 0}, "give a share to try"),
        ({"size": "1MB", "prune_if_better": 0.75}, "prune_if_better: 0.75 would leave 1 of 4"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused_by_the_plan(choosing, here, keys, message):
    entry = {"method": "tuned", "prune_if_better": 0.25} | keys
    with pytest.raises(QuantmillError, match=message):
        lifecycle.make_plan([], small_config(choosing.config["models"][0], [entry]))


def test_a_model_that_looks_its_experts_up_in_a_table_is_not_pruned():
    """The table would go on naming experts that are gone."""
    released = {"model_type": "deepseek_v4", "n_routed_experts": 8, "num_experts_per_tok": 2}
    for config in (released, transformers.AutoConfig.for_model(**released).to_dict()):
        with pytest.raises(QuantmillError, match="a fixed table sends each token to its experts"):
            experts.pruned_config(config, 4)
    assert experts.kept(released | {"num_hash_layers": 0}, 0.5) == 4
