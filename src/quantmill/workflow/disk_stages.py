"""The jobs of a run with a disk budget start one stage at a time.

Edges in the DAG could also order them, but then one failed job would hold back all later stages.
"""

import sys
from collections.abc import Collection

from quantmill.resources.budget import Budget


class Pacer:
    """Jobs are known here by their records. One of no stage, such as a build on a cluster, goes first."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._entered = budget, set[int]()
        self._stages = {spec.link.record: at for at, stage in enumerate(budget.stages) for spec in stage.jobs}
        self.refused: set[int] = set()

    def admit(self, ready: Collection[str], running: Collection[str]) -> set[str]:
        """Return those of the ready jobs that may start now. Those of a stage that cannot fit are failed instead."""
        for index in sorted({self._stages.get(record, -1) for record in (*ready, *running)} - self.refused):
            own = {record for record in ready if self._stages.get(record, -1) == index}
            if index >= 0 and index not in self._entered and (problem := self._budget.make_room(index)):
                self.refused.add(index)
                for job in (spec.link for spec in self._budget.stages[index].jobs if spec.link.record in own):
                    job.fail(problem)
                    print(f"error: {job.title}: {problem}", file=sys.stderr)
                continue
            self._entered.add(index)
            return own
        return set()
