"""Devices, placement, speed, and the `fit` command."""

import json
import shlex
import subprocess
from dataclasses import replace

import pytest

from quantmill.cli import fit_answers, fit_report
from quantmill.config import config_file, hardware
from quantmill.config.sizes import parse_gib
from quantmill.errors import QuantmillError
from quantmill.fit import advice, memory, offload
from quantmill.fit.anatomy import anatomy
from quantmill.fit.setup import Setup
from support.architectures import CONFIGS, DEEPSEEK_671B, LLAMA_8B, QWEN_30B, QWEN_72B
from support.project import BIN

TABLE = hardware.table()
LONG_30B = QWEN_30B | {"max_position_embeddings": 262144}


def on(names, context=8192, **options):
    return Setup(hardware.resolve(names, TABLE), context, **options)


@pytest.fixture
def ask(tmp_path):
    def ask(config, quants, setup, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return fit_answers.answer(fit_answers.Question(str(tmp_path), quants, setup, 512, 128, **options), TABLE)

    return ask


@pytest.fixture(scope="module", params=[QWEN_72B, QWEN_30B], ids=["dense", "experts"])
def large(sizer, outline_of, request):
    outline = outline_of(request.param)
    return anatomy(outline), advice.CandidateFile("Q4_K_M", "it's.gguf", sizer.stock(outline, ["Q4_K_M"])["Q4_K_M"])


def command(folder, *words, status=0):
    done = subprocess.run([BIN / "quantmill", "fit", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("4090", "RTX 4090 24GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti SUPER 16GB"),
        ("rtx_4060ti-16gb", "RTX 4060 Ti 16GB"),
        ("80 GB A100", "A100 PCIe 80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 SXM 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM 80GB"),
        ("AMD Radeon RX 7900 XTX", "RX 7900 XTX 24GB"),
        ("Ryzen AI Max+ 395", "Ryzen AI Max+ 395 128GB"),
        ("m2 max 32 GiB", "Apple M2 Max 32GB"),
        ("2x3090", "2x RTX 3090 24GB"),
        ("MI300X x 8", "8x MI300X 192GB"),
        ("5090+4090", "RTX 5090 32GB + RTX 4090 24GB"),
    ],
)
def test_devices_are_found_by_the_names_in_use(words, names):
    found = hardware.resolve(words, TABLE)
    assert hardware.describe(found) == names and hardware.resolve(names, TABLE) == found


def test_every_device_is_found_by_its_own_name():
    assert [hardware.resolve(device.name, TABLE) for device in TABLE] == [(device,) for device in TABLE]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RTX 4091", "not a known device.*did you mean RTX 4090"),
        ("RTX 4090 Laptop", "not a known device"),
        ("A100", "ambiguous; choose from A100 PCIe 40GB"),
        ("2x M4 Max", "unified memory"),
        ("0x 3090", "names 0 devices"),
        ("3090 0.5GB", "no memory"),
    ],
)
def test_a_doubtful_device_is_refused(words, message):
    with pytest.raises(QuantmillError, match=message):
        hardware.resolve(words, TABLE)


def test_the_check_case(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))
    words = ["config.json", "--quant", "bf16", "--gpu", "A100 80GB", "--context", "8k"]
    asked, *others = json.loads(command(tmp_path, *words, "--json"))["variants"]
    assert (asked["name"], asked["kv_bytes"], asked["verdict"]) == ("BF16", 2_684_354_560, "does not fit")
    assert asked["file_bytes"] == pytest.approx(138_685 * 2**20, rel=1e-4)  # as published
    assert asked["file_bytes"] + asked["kv_bytes"] < asked["total_bytes"][0] < asked["total_bytes"][1]
    assert 0 < asked["decode_tps"] < asked["ceiling_tps"] < asked["prefill_tps"] and asked["suggestion"] is None
    assert (others[0]["name"], others[0]["suggestion"]) == ("Q8_0", "a smaller variant")
    assert (
        "does not fit" in (table := command(tmp_path, *words))
        and "~145.42 GB" in table
        and others[0]["command"] in table
    )
    served = json.loads(command(tmp_path, *words, "--engine", "vllm", "--json"))["variants"][0]
    assert (served["file_bytes"], served["kv_bytes"], served["verdict"]) == (
        145_412_407_296,
        2_684_354_560,
        "does not fit",
    )


def test_sizes_are_those_of_published_files(ask):
    assert ask(QWEN_72B, ["Q4_K_M"], on("H200")).variants[0].file_bytes == pytest.approx(47_415_715_488, rel=1e-4)
    assert ask(QWEN_30B, ["Q4_K_M"], on("H200")).variants[0].file_bytes == pytest.approx(18_556_685_824, rel=1e-4)


def test_a_config_adds_devices_and_a_gguf_is_taken_as_it_is(llama_gguf, tmp_path):
    own = {"name": "My card", "memory_gib": 2, "bandwidth_gbs": 100, "tflops": 5, "reserve_gib": 0.5}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": ["a/b"], "devices": [own]}))
    report = json.loads(command(tmp_path, llama_gguf, "--gpu", "my-card", "--configfile", "c.yaml", "--json"))
    (answer,) = report["variants"]
    assert (answer["file_bytes"], answer["file_source"]) == (llama_gguf.stat().st_size, "measured")
    assert answer["devices"][0]["capacity_bytes"] == 1.5 * 2**30 and shlex.split(answer["command"])[2] == str(
        llama_gguf
    )
    assert report["warnings"] == [
        "8192 tokens is beyond the model's native context of 1024, so the answers are for that limit"
    ]
    assert answer["context"] == answer["longest_context"] == 1024 and " -c 1024 " in answer["command"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["config.json", "--quant", "Q4KM"], "did you mean Q4_K_M"),
        (["config.json", "--cache-type", "fp8"], "llama.cpp has no fp8 cache"),
        (["config.json", "--cpu-experts", "2"], "no experts"),
        (["absent.gguf"], "absent.gguf does not exist"),
        (["broken.gguf"], "broken.gguf is not a GGUF"),
    ],
)
def test_a_bad_question_is_explained(tmp_path, words, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    (tmp_path / "broken.gguf").write_text("<html>")
    assert message in command(tmp_path, *words, "--gpu", "4090", status=1)


def test_an_unknown_architecture_says_so(ask):
    report = ask(QWEN_30B | {"model_type": "novel"}, ["Q4_K_M"], on("4090"))
    assert not report.vouched and "cannot vouch" in report.warnings[0]


def test_verdicts_worsen_with_the_context_and_the_longest_one_just_fits(large):
    model, candidate = large
    model, setup = replace(model, native_context=2**22), on("H100 SXM")
    longest = memory.longest_context(model, candidate.sizes, setup)
    contexts = (longest // 8, longest, longest + 256, 2 * longest)
    verdicts = [advice.assess(model, candidate, replace(setup, context=context)).verdict for context in contexts]
    assert verdicts == ["headroom", "fits", "tight", "does not fit"]


def test_every_byte_is_placed_once_and_the_split_is_the_best_one(large):
    model, candidate = large
    sizes = candidate.sizes
    for options in (
        {},
        {"gpu_layers": 20},
        {"cpu_experts": 10},
        {"gpu_layers": 40, "cpu_experts": 20},
        {"gpu_layers": 0},
    ):
        shares = memory.place(model, sizes, setup := on("5090 + 4090", **options))
        assert (
            sum(share.weight_bytes for share in shares)
            == sum(sizes.layer_bytes + sizes.expert_bytes) + sizes.lookup_bytes
        )
        assert sum(share.cache_bytes for share in shares) == sum(memory.kv_bytes(model, setup))
    larger, smaller, _ = memory.place(model, sizes, on("5090 + 4090"))
    one_layer = 2 * larger.weight_bytes / len(larger.layers) / smaller.capacity_bytes
    loads = [share.total_bytes[1] / share.capacity_bytes for share in (larger, smaller)]
    assert len(larger.layers) > len(smaller.layers) and abs(loads[0] - loads[1]) < one_layer


def test_unified_memory_holds_the_embeddings_too(large):
    model, candidate = large
    (share,) = memory.place(model, candidate.sizes, on("M2 Max 64GB"))
    assert share.capacity_bytes == 48 * 2**30 and share.weight_bytes == pytest.approx(
        candidate.sizes.file_bytes, rel=1e-3
    )


def test_each_suggestion_fits_and_is_the_least_change(ask):
    asked, *others = ask(LONG_30B, ["Q4_K_M"], on("4090", 65536)).variants
    changes = {answer.suggestion: answer for answer in others}
    assert asked.verdict in ("tight", "does not fit") and {answer.verdict for answer in others} <= {"fits", "headroom"}
    experts = next(answer.cpu_experts for answer in others if answer.cpu_experts)
    assert list(changes) == [
        "a smaller variant",
        "a q8_0 cache",
        f"a context of {asked.longest_context} tokens" if asked.longest_context < 65536 else None,
        f"the experts of {experts} layers on the CPU",
        "RTX 5090 32GB",
    ]
    assert changes["a smaller variant"].name == "IQ4_XS" and f"--n-cpu-moe {experts}" in others[3].command
    assert ask(LONG_30B, ["Q4_K_M"], on("4090", 65536, cpu_experts=experts - 1)).variants[0].verdict != "fits"


def test_the_files_are_ranked_again_after_each_change(ask):
    report = ask(LLAMA_8B, ["Q8_0", "Q4_K_M", "Q3_K_M"], on("4090", sequences=20))
    found = {answer.suggestion: answer.name for answer in report.variants if answer.suggestion}
    assert report.best is None and found["a q8_0 cache"] == "Q8_0" and found["19 sequences at once"] == "Q3_K_M"
    assert "Nothing asked for surely fits" in fit_report.render(report)


def test_the_host_must_hold_what_is_kept_there(ask):
    def answer(**options):
        report = ask(DEEPSEEK_671B, ["Q4_K_M"], on("3090", cpu_experts=61, **options))
        return report.variants, fit_report.render(report)

    (unknown,), printed = answer()
    assert "headroom if 367.7 GiB of RAM is free" in printed and unknown.devices[-1].capacity_bytes is None
    (short, *others), printed = answer(ram_gib=64)
    assert (short.verdict, short.empty_decode_tps, others[0].suggestion) == ("does not fit", None, "384 GB of RAM")
    assert printed.splitlines()[4].count("~") == 1 and short.command not in printed  # Only its size is given.
    (enough,), _ = answer(ram_gib=384)
    assert enough.verdict == "fits" and enough.empty_decode_tps > enough.decode_tps == unknown.decode_tps
    assert 3 * enough.decode_tps < answer(ram_gib=384, ram_bandwidth_gbs=460)[0][0].decode_tps


def test_with_ram_each_type_has_its_least_offload_and_the_best_at_a_usable_speed_is_run(ask):
    report = ask(QWEN_30B, [], on("4080", 32768, ram_gib=64))
    answers, printed = {answer.name: answer for answer in report.variants}, fit_report.render(report)
    assert report.best == "Q8_0" and answers["Q8_0"].decode_tps == pytest.approx(29, rel=0.05)
    assert {answer.verdict for answer in answers.values()} == {"fits"} and not answers["Q2_K"].offload
    assert report.trades[-1] == "Q2_K" and "Smaller and faster: Q2_K, all on the GPU" in printed
    experts = answers["Q8_0"].cpu_experts
    assert f"--n-cpu-moe {experts} " in answers["Q8_0"].command
    assert ask(QWEN_30B, ["Q8_0"], on("4080", 32768, ram_gib=64, cpu_experts=experts - 1)).best is None

    hurried = ask(QWEN_30B, [], on("4080", 32768, ram_gib=64, min_tps=answers["Q5_K_M"].decode_tps))
    assert hurried.best == "Q5_K_M" and hurried.trades[0] == "Q6_K"
    alone = ask(QWEN_30B, [], on("4080", 32768))
    hint = alone.variants[-1]
    assert (alone.best, hint.name, hint.suggestion) == ("Q2_K", "Q8_0", answers["Q8_0"].offload)
    assert hint.ram_gib is None and "GiB of RAM is free" in fit_report.render(alone)


def test_where_no_file_is_fast_enough_a_fast_one_is_run_and_the_answer_says_so(ask):
    report = ask(QWEN_72B, [], on("4090", ram_gib=64))
    assert (report.best, report.trades) == ("Q2_K", ["Q3_K_M"])
    assert "None of these writes 10 tokens/s" in fit_report.render(report)
    assert ask(QWEN_72B, [], on("4090", ram_gib=64, min_tps=0)).best == "Q8_0"


def test_a_file_as_good_as_the_original_stays_on_the_card(ask):
    report = ask(LLAMA_8B, [], on("3080 10GB", 16384, ram_gib=64))
    larger = report.variants[0]
    assert (report.best, report.trades) == ("Q6_K", ["Q8_0"]) and larger.offload and larger.decode_tps > 10


def test_layers_leave_the_card_only_after_all_experts(sizer, outline_of):
    outline = outline_of(DEEPSEEK_671B)
    model, sizes = anatomy(outline), sizer.stock(outline, ["Q2_K"])["Q2_K"]
    found = offload.settle(model, sizes, on("3060", ram_gib=512))
    assert found.cpu_experts == 61 and memory.fits(model, sizes, found)
    assert not memory.fits(model, sizes, replace(found, gpu_layers=found.gpu_layers + 1))
    assert offload.describe(model, found).endswith(f"{found.gpu_layers - 1} of 61 layers on the GPU")


def test_no_answer_or_alternative_is_beyond_the_models_own_context(ask):
    report = ask(QWEN_30B, ["Q8_0"], on("3060", 102400))
    assert len(report.variants) > 2 and report.variants[0].context == 40960
    assert max(max(answer.context, answer.longest_context) for answer in report.variants) == 40960


def test_llama_cpp_serves_at_most_256_sequences(ask):
    assert "-np 256" in ask(LLAMA_8B, ["Q8_0"], on("H100 SXM", 1024, sequences=256)).variants[0].command
    with pytest.raises(QuantmillError, match="at most 256 sequences at once; choose fewer, or vLLM"):
        ask(LLAMA_8B, ["Q8_0"], on("H100 SXM", 1024, sequences=300))


def test_unlike_cards_come_with_the_order_that_the_split_assumes(ask):
    (warning,) = ask(LLAMA_8B, ["Q8_0"], on("5090 + 4090")).warnings
    assert "order RTX 5090 32GB, RTX 4090 24GB" in warning and "--list-devices" in warning
    assert not ask(LLAMA_8B, ["Q8_0"], on("2x 4090")).warnings


def test_checkpoints_and_the_prompt_cache_share_the_ram_that_is_left(ask):
    gemma = CONFIGS["gemma3_text"] | {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
    gemma |= {"head_dim": 128, "sliding_window": 1024, "max_position_embeddings": 131072}
    each_bytes, counts = 52 * 2 * 16 * 128 * 2 * (1024 + 512), []
    for name in ("M4 8GB", "M4 16GB", "M3 Ultra"):
        answer = ask(gemma, ["Q8_0"], on(name)).variants[0]
        (use,), words = answer.devices, shlex.split(answer.command)
        count, cache_mib = (int(words[words.index(flag) + 1]) for flag in ("--ctx-checkpoints", "--cache-ram"))
        held_bytes = use.weight_bytes + use.cache_bytes + use.working_bytes[1]
        assert held_bytes + count * each_bytes + cache_mib * 2**20 <= use.capacity_bytes
        counts.append(count)
    assert counts[0] < counts[1] < counts[2] == 32
    assert f"--ctx-checkpoints {8 * 2**30 // each_bytes} " in ask(gemma, ["Q8_0"], on("4090")).variants[0].command
    assert "--ctx-checkpoints" not in ask(LLAMA_8B, ["Q8_0"], on("M4")).variants[0].command


def test_the_iq_types_are_offered_only_when_nothing_larger_fits(ask):
    assert ask(LLAMA_8B, [], on("4090")).variants[-1].name == "Q2_K"
    report = ask(DEEPSEEK_671B, [], on("3090", cpu_experts=61, ram_gib=192))
    asked = [answer.name for answer in report.variants if not answer.suggestion]
    assert asked[-3:] == ["Q2_K", "IQ2_M", "IQ2_XS"] and report.best == "IQ2_XS"
    assert "163840 (model's limit)" in fit_report.render(report)


def test_ram_is_in_gib_and_is_the_memory_of_a_unified_device(tmp_path):
    assert [parse_gib(word) for word in ("64", "64GB", " 64 gib ", "64G", "1.5TB")] == [64] * 4 + [1536]
    for word in ("", "0", "-8", "64MB", "nan", "1e3", "64000000000"):
        with pytest.raises(ValueError, match="such as 64GB"):
            parse_gib(word)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    words = ["config.json", "--quant", "Q8_0", "--ram", "64GB", "--json", "--gpu"]
    (card,), (mac,) = (json.loads(command(tmp_path, *words, name))["variants"] for name in ("4090", "M4 Max"))
    assert card["devices"][-1]["capacity_bytes"] == pytest.approx(57.6 * 2**30) and mac["gpus"] == "Apple M4 Max 64GB"
    assert "another size" in command(tmp_path, *words, "M4 Max 36GB", status=1)


def test_vllm_takes_what_its_published_logs_show(ask):
    """These figures are from the logs that benchmarks/vllm_memory.py names."""
    for count, weights_gib, working_gib, tokens_per_gib in ((1, 14.99, 3.05, 8192), (4, 3.77, 4.69, 32767)):
        answer = ask(LLAMA_8B, ["BF16"], on(f"{count}x H100 SXM", 256, sequences=1024, engine="vllm")).variants[0]
        use = answer.devices[0]
        assert use.weight_bytes / 2**30 == pytest.approx(weights_gib, rel=0.01)
        assert use.working_bytes[0] < working_gib * 2**30 < use.working_bytes[1]
        assert 256 * 1024 / (use.cache_bytes / 2**30) == pytest.approx(tokens_per_gib, rel=0.001)


def test_speeds_are_near_published_ones_and_count_only_active_experts(ask):
    llama_7b = CONFIGS["llama"] | {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "head_dim": 128,
    }
    llama_7b |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32000}
    for gpu, prefill_tps, decode_tps in (("3090", 5560, 162), ("M2 Max", 671, 66), ("7900 XT", 3098, 116)):
        answer = ask(llama_7b, ["Q4_0"], on(gpu, 256)).variants[0]
        assert (answer.prefill_tps, answer.decode_tps) == pytest.approx((prefill_tps, decode_tps), rel=0.3)
    sparse = ask(QWEN_30B, ["Q8_0"], on("DGX Spark", 16384)).variants[0]
    assert sparse.decode_tps == pytest.approx(40.2, rel=0.2) and sparse.decode_tps > 3 * 273e9 / sparse.file_bytes


def test_depth_offload_and_company_slow_a_sequence(large):
    plain = advice.assess(*large, on("H200"))
    for slower in (on("H200", 32768), on("H200", gpu_layers=30), on("H200", sequences=8), on("H200 + 4090")):
        assert advice.assess(*large, slower).decode_tps < plain.decode_tps
    assert 8 * advice.assess(*large, on("H200", sequences=8)).decode_tps > plain.decode_tps


def test_a_faster_reader_shortens_only_the_wait_for_the_first_token(large):
    mac, spark = on("M3 Ultra"), on("DGX Spark")
    alone, helped = advice.latency(*large, mac, 8000, 100), advice.latency(*large, mac, 8000, 100, spark)
    assert advice.latency(*large, spark, 8000, 100)[0] < helped[0] < alone[0]
    assert helped[1] - helped[0] == pytest.approx(alone[1] - alone[0])
    assert alone[1] - alone[0] == pytest.approx(100 / advice.assess(*large, on("M3 Ultra", 8050)).decode_tps, rel=1e-3)


def test_a_measurement_replaces_the_estimate_on_its_own_devices_only(large):
    model, candidate = large
    timed = replace(candidate, timings=[advice.Timing(("H200 NVL 141GB",), "f16", 4096, 7.0, 70.0)])
    found = advice.assess(model, timed, on("H200 NVL", 4096))
    assert (found.speed_source, found.decode_tps, found.prefill_tps) == (
        "measured",
        pytest.approx(7),
        pytest.approx(70),
    )
    deeper = advice.assess(model, timed, on("H200 NVL", 8192))
    assert deeper.speed_source == "scaled" and 5 < deeper.decode_tps < 7
    for other in (on("H100 SXM", 4096), on("H200 NVL", 4096, cache_type="q8_0"), on("H200 NVL", 4096, sequences=2)):
        assert advice.assess(model, timed, other) == advice.assess(model, candidate, other)


def test_vllm_holds_the_vision_encoder_too(ask):
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 896}
    blind, seeing = (
        ask(config, ["FP8"], on("L40S", engine="vllm")).variants[0].devices[0].weight_bytes
        for config in (LLAMA_8B, LLAMA_8B | {"vision_config": vision})
    )
    assert seeing - blind == pytest.approx(2 * 420e6, rel=0.1)  # This is SigLIP, with 420M parameters in 16 bits.


def test_vllm_slices_weights_and_copies_the_cache_of_too_few_heads(ask):
    for count, copies in ((2, 1), (8, 2)):
        answer = ask(QWEN_30B, ["FP8"], on(f"{count}x L40S", engine="vllm")).variants[0]
        assert sum(use.cache_bytes for use in answer.devices) == copies * answer.kv_bytes
        assert (
            answer.devices[0].weight_bytes == answer.file_bytes // count and f"parallel-size {count}" in answer.command
        )
    with pytest.raises(QuantmillError, match="between 3 GPUs"):
        ask(QWEN_30B, ["FP8"], on("3x L40S", engine="vllm"))


@pytest.mark.parametrize(
    ("changes", "kind", "gpus", "message"),
    [
        ({"num_attention_heads": 24, "hidden_size": 3072}, "BF16", "3x L40S", "heads between 3 GPUs"),
        ({"intermediate_size": 29570}, "BF16", "4x L40S", "matrices between 4 GPUs"),
        ({}, "INT4", "2x L40S", "groups of 128 between 2 GPUs.*`group_size: 64`"),
        ({}, "INT4", "8x V100 32GB", "which V100 32GB lacks"),
        ({}, "INT4", "P100", "which P100 16GB lacks"),
    ],
)
def test_a_setup_that_vllm_would_not_start_on_is_refused(ask, changes, kind, gpus, message):
    with pytest.raises(QuantmillError, match=message):
        ask(QWEN_72B | changes, [kind], on(gpus, engine="vllm"))


def test_only_the_type_that_vllm_cannot_slice_is_left_out(ask):
    report = ask(QWEN_72B, [], on("2x L40S", engine="vllm"))
    assert not [answer for answer in report.variants if answer.name == "INT4" and "parallel" in answer.command]
    assert report.variants[1].name == "FP8" and "INT4 is left out" in report.warnings[-1]


def test_mlx_lm_gets_the_largest_variant_that_a_mac_holds(ask):
    report = ask(QWEN_30B, [], on("M4 32GB", engine="mlx-lm"))
    # Metal gives 21.3 GiB of this Mac's memory. The weights alone take 19.5 GiB at 5.5 bits, and 23.1 GiB at 6.5.
    assert report.best == "5.5bpw" and report.variants[3].file_bytes == pytest.approx(17.2e9, rel=0.01)
    assert report.variants[3].command.startswith("mlx_lm.server") and "never measured" in report.warnings[0]
    assert [answer.name for answer in ask(LLAMA_8B, ["5", "3.2bpw"], on("M4", engine="mlx-lm")).variants] == [
        "5bpw",
        "3.2bpw",
    ]
    for config, quants, gpus, message in [
        (LLAMA_8B, [], "4090", "only on Apple silicon"),
        (LLAMA_8B, ["Q4_K_M"], "M4", "not a size for mlx-lm"),
        (CONFIGS["nemotron_h"], [], "M4", "cannot write a nemotron_h"),
    ]:
        with pytest.raises(QuantmillError, match=message):
            ask(config, quants, on(gpus, engine="mlx-lm"))


def test_the_prompt_cache_gets_only_what_is_left_of_unified_memory(large):
    model, candidate = large
    for name in ("M3 Ultra", "M2 Max 64GB", "M3 Pro", "CPU"):
        fit = advice.assess(model, candidate, on(name))
        (use,), words = fit.devices, shlex.split(fit.command)
        spare_mib = (use.capacity_bytes - use.weight_bytes - use.cache_bytes - use.working_bytes[1]) // 2**20
        assert words[words.index("--cache-ram") + 1] == str(sorted([0, spare_mib, 8192])[1])
    assert "--cache-ram" not in advice.assess(model, candidate, on("H200")).command


@pytest.mark.parametrize(
    ("server", "gpu", "end"),
    [("llama.cpp", "H200", " --port 8080"), ("vllm", "H200", ""), ("mlx-lm", "M3 Ultra", "")],
)
def test_a_launch_command_listens_on_loopback_only(large, server, gpu, end):
    assert advice.assess(*large, on(gpu, engine=server)).command.endswith(f" --host 127.0.0.1{end}")


def test_an_iq4_nl_cache_is_for_cpus_only(large):
    assert "-ctk iq4_nl" in advice.assess(*large, on("CPU", cache_type="iq4_nl")).command
    for name in ("H200", "MI300X", "M3 Ultra"):
        with pytest.raises(QuantmillError, match="attention on the CPU; use q4_0"):
            advice.assess(*large, on(name, cache_type="iq4_nl"))


@pytest.mark.parametrize("cache", ["q4_1", "q5_0", "q5_1"])
def test_caches_without_a_kernel_in_default_builds_are_refused_on_cuda_and_rocm(large, cache):
    assert f"-ctk {cache}" in advice.assess(*large, on("M3 Ultra", cache_type=cache)).command
    for name in ("H200", "MI300X"):
        with pytest.raises(QuantmillError, match="use q8_0 or q4_0"):
            advice.assess(*large, on(name, cache_type=cache))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"catalog": {"gpus": ["RTX 9999"]}}, r"catalog.gpus\[0\]: .*not a known device"),
        ({"catalog": {"contexts": ["lots"]}}, r"catalog.contexts\[0\]: .*such as 8192 or 32k"),
        (
            {"variants": [{"method": "tuned", "fit": {"gpu": "A100", "context": 8}}]},
            r"variants\[0\].fit.gpu: .*ambiguous",
        ),
        ({"variants": [{"method": "tuned", "fit": {"gpu": 3090, "contxt": 8}}]}, "unknown key; did you mean context"),
        ({"evaluate": {"speed": {"cache_type": "q8"}}}, "not a cache type"),
        ({"evaluate": {"speed": {"batch": [*range(1, 99)], "depths": [*range(99)]}}}, "9702 combinations"),
    ],
)
def test_bad_hardware_in_a_config_is_explained(settings, message):
    with pytest.raises(QuantmillError, match=message):
        config_file.parse({"models": ["a/b"], **settings})
