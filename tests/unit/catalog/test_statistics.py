import numpy as np
import pytest

from quantmill.catalog import accuracy
from quantmill.config.accuracy import Gates
from quantmill.maths import statistics
from support.items import PROTOCOL, result


@pytest.mark.parametrize(("count", "lost", "gained"), [(50, 0.02, 0), (164, 0.1, 0.02), (1000, 0.05, 0.05)])
def test_the_interval_holds_the_truth_nineteen_times_in_twenty(count, lost, gained):
    random, held, widths = np.random.default_rng(0), [], []
    for _ in range(1000):
        changes = random.choice([-1, 1, 0], count, p=[lost, gained, 1 - lost - gained])
        low, high = statistics.paired_interval((changes > 0).tolist(), (changes < 0).tolist())
        held.append(low <= gained - lost <= high)
        widths.append(high - low)
    assert np.mean(held) > 0.935
    assert np.mean(widths) < 2 * 1.96 * np.sqrt((lost + gained + 2.5 / count) / count)


def test_graded_items_get_students_interval():
    assert statistics.paired_interval([0.5, 0.7, 0.9], [0.4, 0.5, 0.6]) == pytest.approx((-0.0484, 0.4484), abs=1e-4)


def test_verdicts_chance_and_the_task_gate(engine):
    reference = result([1] * 60 + [0] * 40, engine)
    swapped, broken = result([0] * 10 + [1] * 60 + [0] * 30, engine), result([1] * 30 + [0] * 70, engine)
    same, worse = (accuracy.task_entry(one, reference, [reference, swapped, broken], "") for one in (swapped, broken))
    assert (same.difference.verdict, same.difference.flipped, same.rank, same.at_chance) == (
        accuracy.SAME,
        0.2,
        1,
        False,
    )
    assert (worse.difference.verdict, worse.difference.mean, worse.rank, worse.at_chance) == ("worse", -0.3, 3, True)
    assert [*accuracy.rejections(Gates(max_task_drop=0.29), {}, {"a": same, "b": worse})] == [
        "it loses 0.3 on b, above gates.max_task_drop of 0.29"
    ]
    assert not [*accuracy.rejections(Gates(max_task_drop=0.3), {}, {"b": worse})]


def test_only_results_of_one_protocol_compare(engine):
    one = result([1, 0], engine)
    assert accuracy.comparable(one, result([0, 0], engine))
    for changes in ({"bos_added": True}, {"protocol": PROTOCOL.model_copy(update={"num_fewshot": 5})}):
        assert not accuracy.comparable(one, result([1, 0], engine, **changes))
