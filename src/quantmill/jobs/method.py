"""A method is one way to make a variant, in one file format."""

from abc import abstractmethod
from typing import cast

from quantmill.config.expansion import Variant
from quantmill.config.methods import MethodSyntax
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.sizes import SizedModel
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin


class Method(MethodSyntax):
    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        """Raise a QuantmillError if the model's config shows that this variant cannot be made."""

    def caution(self, variant: Variant, pin: ModelPin) -> str | None:
        """Say, from the model's config, why the variant may not be what its user wants, although it can be made."""
        return None

    @abstractmethod
    def add_jobs(self, model: PlannedModel, variant: Variant) -> dict[str, Link]:
        """Add the jobs that make the variant to the plan, and return them by their fields in a `Row`."""

    @abstractmethod
    def estimate_bytes(self, model: SizedModel, variant: Variant) -> int:
        """Estimate the size of the variant's file before it is made."""

    def why_not_smaller(self, model: SizedModel) -> list[str]:
        """Return what is unusual about the model, if that keeps `smallest_bytes` high."""
        return []

    def smallest_bytes(self, model: SizedModel, variant: Variant) -> int:
        """Return a size that no file of this method can be below, for a variant that asks for a size."""
        return 0


def method_of(variant: Variant) -> Method:
    """Return the method that makes a variant."""
    return cast(Method, variant.maker)
