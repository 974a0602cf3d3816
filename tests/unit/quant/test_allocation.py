import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantmill.quant import allocation

BITS = (2.625, 3.4375, 4.25, 4.5, 5.5, 6.5625, 8.5)


def problem(seed, tensors, unit):
    draw = random.Random(seed)
    options = []
    for _ in range(tensors):
        elements, sensitivity = unit * draw.choice([1, 4, 14, 14, 60]), 10 ** draw.uniform(-2, 2)
        options.append([(int(elements * bits / 8), sensitivity * draw.uniform(0.8, 1.2) * 4**-bits) for bits in BITS])
    least, most = (sum(choices[end][0] for choices in options) for end in (0, -1))
    return options, draw.randint(least, most)


def totals(options, picks):
    return [
        sum(column)
        for column in zip(*(choices[pick] for choices, pick in zip(options, picks, strict=True)), strict=True)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_the_choice_is_as_good_as_trying_everything(seed):
    options, budget = problem(seed, 5, 2**20)
    everything = (totals(options, picks) for picks in itertools.product(range(len(BITS)), repeat=len(options)))
    size, loss = totals(options, allocation.choose(options, budget))
    assert size <= budget and loss <= 1.002 * min(loss for size, loss in everything if size <= budget)


@pytest.mark.parametrize(("tensors", "unit"), [(15, 2**14), (200, 2**22), (700, 2**28)])
def test_a_budget_is_filled_and_never_exceeded(tensors, unit):
    for seed in range(2):
        options, budget = problem(seed, tensors, unit)
        least = int(allocation.FILL * budget)
        assert least <= totals(options, allocation.choose(options, budget, least))[0] <= budget


def test_a_limit_on_time_is_kept_at_little_cost():
    options, budget = problem(1, 40, 2**20)
    times = [
        [size / bits * (1 if bits == 4.5 else 1.4) for (size, _), bits in zip(own, BITS, strict=True)]
        for own in options
    ]

    def time(picks):
        return sum(own[pick] for own, pick in zip(times, picks, strict=True))

    free = allocation.choose(options, budget)
    limited = allocation.choose_in_time(options, times, 0.97 * time(free), budget)
    assert time(limited) <= 0.97 * time(free) and totals(options, limited)[0] <= budget
    # A limit that would cost too much is approached, and exceeded.
    strained = allocation.choose_in_time(options, times, 0.7 * time(free), budget)
    assert 0.7 * time(free) < time(strained) < time(limited)
    assert totals(options, limited)[1] < totals(options, strained)[1] < 1.5 * totals(options, free)[1]
    assert allocation.choose_in_time(options, times, time(free), budget) == free


def test_the_ends_of_the_range():
    options, _ = problem(0, 30, 2**20)
    least = sum(choices[0][0] for choices in options)
    assert allocation.choose(options, least) == [0] * 30
    assert allocation.choose(options, 100 * least, 99 * least) == [len(BITS) - 1] * 30
    with pytest.raises(ValueError, match=str(least)):
        allocation.choose(options, least - 1)


LOSSES = st.sampled_from([0, 1, 1e-12]) | st.floats(0, 1)


@given(
    unit=st.integers(0, 9).map(lambda power: 10**power),
    tensors=st.lists(st.lists(st.tuples(st.integers(1, 30), LOSSES), min_size=1, max_size=6), min_size=1, max_size=25),
    data=st.data(),
)
def test_an_allocation_fits_and_no_single_change_improves_it(unit, tensors, data):
    """The problems have ties, options that are worse in every way, losses of zero, and tensors without a choice."""
    options = [[(unit * size, loss) for size, loss in choices] for choices in tensors]
    budget = data.draw(st.integers(*(sum(end(choices)[0] for choices in options) for end in (min, max))))
    picks = allocation.choose(options, budget)
    chosen = [choices[pick] for choices, pick in zip(options, picks, strict=True)]
    spare = budget - sum(size for size, _ in chosen)
    assert spare >= 0 and picks == allocation.choose(options, budget)
    for choices, (size, loss) in zip(options, chosen, strict=True):
        assert all(other > loss - 1e-9 for larger, other in choices if larger - size <= spare)
