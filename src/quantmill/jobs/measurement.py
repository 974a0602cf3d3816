"""A measurement plans the jobs that measure a file, and says how the catalog shows their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from quantmill import registry
from quantmill.config.accuracy import Gates
from quantmill.config.methods import MeasurementSyntax
from quantmill.jobs.graph import PlannedFile, PlannedModel
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Row
from quantmill.text import Table


class Measurement(MeasurementSyntax, ABC):
    name: str  # This is its field in a `Row` of the plan and in an `Entry` of the catalog.
    requires: frozenset[str] = frozenset()  # A file is measured only if its backend has these capabilities.
    position = 100  # The catalog shows measurements in this order.

    @abstractmethod
    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        """Add the jobs that the config asks for to the plan, and return them by their fields in a `Row`."""

    def add_model_jobs(self, model: PlannedModel) -> dict[str, Any]:
        """Add the jobs that all of a model's files share, and return them by their fields in the reference's `Row`."""
        return {}

    def setting(self, file: PlannedFile) -> Any:
        """Return what the config says under this measurement's name in `evaluate`."""
        return getattr(file.evaluate, self.name)

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Return the fields of each row's catalog entry. By default that is a list of its jobs' results as JSON."""
        found = ([link.find(link.kind.result) for link in getattr(row, self.name, ())] for row in rows)
        return [{self.name: [result.model_dump(mode="json") for result in results if result]} for results in found]

    def flags(self, entry: Entry) -> Iterable[Flag]:
        """Return what a reader should know about this row before choosing it."""
        return ()

    def rejections(self, entry: Entry, gates: Gates) -> Iterable[str]:
        """Return the reasons for which the gates reject this row. A gate judges the figure, not its interval."""
        return ()

    def columns(self, entry: Entry) -> dict[str, Any]:
        """Return this row's cells in catalog.csv."""
        return {}

    def tables(self, entries: Sequence[Entry], /) -> Iterable[Table]:
        """Return the tables that the README, the site and the cards show for one model's rows."""
        return ()

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        """Return the figures that `quantmill reproduce` compares, each with its standard error."""
        return {}


def measurements() -> list[Measurement]:
    """Return the measurements in the order in which their jobs are planned."""
    return registry.registered(Measurement)


def shown_measurements() -> list[Measurement]:
    """Return the measurements in the order in which the catalog shows them."""
    return sorted(measurements(), key=lambda measurement: measurement.position)
