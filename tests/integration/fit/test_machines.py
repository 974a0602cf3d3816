"""A target with RAM is allocated on the true shapes of large models, with made-up losses."""

import pytest

from benchmarks.machines import machine_of, problem
from quantmill.fit import anatomy, memory, offload
from quantmill.methods.tuned.machine import Placer

# These are the widths of Qwen3-30B-A3B, with a quarter of its layers, and so is the card a quarter of a usual one.
SPARSE = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
SPARSE |= {"num_hidden_layers": 12, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SPARSE |= {"num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936, "max_position_embeddings": 40960}
DENSE = SPARSE | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_experts": 0}
CARD = {"name": "Card", "memory_gib": 6, "bandwidth_gbs": 500, "tflops": 50}


class Chosen:
    def __init__(self, outline, **keys):
        model, (options, losses) = anatomy.anatomy(outline), problem(outline)
        machine, setup = machine_of(outline, [CARD], **{"gpu": "Card", "context": "8k"} | keys)
        kinds = Placer(machine, options).choose(losses)
        sizes = anatomy.gguf_sizes(outline, kinds)
        self.setup = offload.settle(model, sizes, setup)
        assert memory.fits(model, sizes, self.setup)
        self.tps, self.loss = offload.decode_tps(model, sizes, self.setup), sum(losses[n][k] for n, k in kinds.items())
        self.fill = [share.total_bytes[1] / share.capacity_bytes for share in memory.place(model, sizes, self.setup)]
        self.expert_bits = 8 * sum(sizes.expert_bytes) / max(1, sum(layer.expert_weights for layer in model.layers))
        self.other_bits = 8 * sum(sizes.layer_bytes) / sum(layer.weights for layer in model.layers)


@pytest.fixture(scope="module")
def sparse(outline_of):
    return outline_of(SPARSE)


def test_with_enough_ram_nothing_is_squeezed(sparse):
    chosen = Chosen(sparse, ram=64)
    assert chosen.expert_bits == 8.5 and 0 < chosen.setup.cpu_experts < 12 and chosen.setup.gpu_layers is None


def test_with_little_ram_both_memories_are_filled_and_idle_experts_give_way(sparse):
    chosen = Chosen(sparse, ram=2)
    assert min(chosen.fill) > 0.97 and chosen.expert_bits < chosen.other_bits - 1
    assert Chosen(sparse, ram=3).loss < chosen.loss


def test_a_speed_is_kept_and_no_more_is_given_up_for_it(sparse):
    free = Chosen(sparse, ram=64)
    fast = Chosen(sparse, ram=64, min_tps=1.3 * free.tps)
    assert 1.3 <= fast.tps / free.tps < 1.4 and fast.loss > free.loss


def test_several_cards_hold_their_layers(sparse):
    assert Chosen(sparse, gpu="2x Card", ram=1, context="32k", sequences=4).expert_bits < 8.5


def test_a_dense_model_goes_to_ram_only_as_far_as_it_stays_usable(outline_of):
    chosen = Chosen(outline_of(DENSE), ram=64, min_tps=30)
    assert 30 <= chosen.tps < 33 and chosen.setup.gpu_layers < 13 and chosen.other_bits < 8


def test_a_machine_that_is_too_small_has_no_room(sparse):
    machine, _ = machine_of(sparse, [CARD], gpu="Card", ram=1, context="32k", sequences=16)
    assert not Placer(machine, problem(sparse)[0]).has_room()
