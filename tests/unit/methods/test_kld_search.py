"""The search for a KLD, on made-up models whose measured KLD departs from the predicted one."""

import itertools

import numpy as np

from quantmill.methods.tuned import candidates, kld_search
from quantmill.quant import allocation
from quantmill.records.experts import Candidate


def candidate(kld, size_bytes, **fields):
    fields = {"pruned_experts": None, "corpus": "text", "chosen": False, "kld_stderr": kld / 50} | fields
    return Candidate(kld=kld, bytes=size_bytes, **fields)


def test_three_roundings_end_a_little_within_the_target():
    draw, shares = np.random.default_rng(0), []
    for level, slope, target, _ in itertools.product([0.4, 1, 2, 5], [0.8, 1, 1.3], [0.005, 0.05, 0.5], range(5)):
        trials = []
        for _ in range(kld_search.ROUNDINGS):
            predicted = kld_search.next_prediction(target, trials)
            bound = level * 0.05 * (predicted / 0.05) ** slope * draw.lognormal(0, 0.02)
            trials.append(kld_search.RoundedSize(predicted, bound))
        shares.append(max((trial.bound / target for trial in trials if trial.bound <= target), default=0))
    assert min(shares) > 0.6 and np.median(shares) > 0.9


def test_a_file_must_be_within_the_target_with_room_for_noise_and_other_text():
    tried = [candidate(0.049, 100), candidate(0.04, 110), candidate(0.03, 120), candidate(0.04, 105, kld_stderr=0.01)]
    assert [candidates.best(tried, target) for target in (0.05, 0.1, 0.01, None)] == [1, 0, 2, 2]


def test_the_flag_says_whether_the_target_was_met():
    def codes(target, **fields):
        return [flag.code for flag in kld_search.flags(target, [candidate(0.04, 1, chosen=True, **fields)])]

    assert codes(0.05) == ["chosen"] and codes(0.04) == ["kld-missed"]
    assert codes(0.04, is_highest=True) == ["kld-out-of-reach"]


def test_the_frontier_has_the_least_loss_of_each_size():
    draw = np.random.default_rng(0)
    options = [
        [(100 * bits, scale * 4.0**-bits) for bits in range(2, 6 + i % 3)] for i, scale in enumerate(draw.random(9))
    ]
    sizes, losses = allocation.frontier(options)
    assert (np.diff(sizes) > 0).all() and (sizes[0], sizes[-1]) == (1800, 5400)
    for size, loss in zip(sizes, losses, strict=True):
        picks = allocation.choose(options, size)
        assert np.isclose(loss, sum(own[pick][1] for own, pick in zip(options, picks, strict=True)))
