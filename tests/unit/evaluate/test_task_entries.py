from types import SimpleNamespace

import numpy as np
import pytest

from quantmill.config.accuracy import Gates
from quantmill.evaluate.tasks import entries
from quantmill.evaluate.tasks.measurement import Tasks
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


def test_verdicts_chance_and_the_task_gate():
    reference = result([1] * 60 + [0] * 40)
    swapped, broken = result([0] * 10 + [1] * 60 + [0] * 30), result([1] * 30 + [0] * 70)
    same, worse = (entries.task_entry(one, reference, [reference, swapped, broken], "") for one in (swapped, broken))
    assert (same.difference.verdict, same.difference.flipped, same.rank, same.at_chance) == (
        entries.SAME,
        0.2,
        1,
        False,
    )
    assert (worse.difference.verdict, worse.difference.mean, worse.rank, worse.at_chance) == ("worse", -0.3, 3, True)
    assert [*Tasks().rejections(SimpleNamespace(tasks={"a": same, "b": worse}), Gates(max_task_drop=0.29))] == [
        "it loses 0.3 on b, above gates.max_task_drop of 0.29"
    ]
    assert not [*Tasks().rejections(SimpleNamespace(tasks={"b": worse}), Gates(max_task_drop=0.3))]


def test_only_results_of_one_protocol_compare():
    one = result([1, 0])
    assert entries.comparable(one, result([0, 0]))
    for changes in ({"bos_added": True}, {"protocol": PROTOCOL.model_copy(update={"num_fewshot": 5})}):
        assert not entries.comparable(one, result([1, 0], **changes))
