"""Several jobs can share one calibration or one rounding, each with a range of the model's blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class BlockRange(NamedTuple):
    """Ranges are numbered from 0. The one numbered `of` has no blocks, and stands for the head."""

    number: int
    of: int

    @staticmethod
    def of_job(settings: Mapping[str, Any]) -> "BlockRange":
        return BlockRange(*settings.get("share", (0, 1)))

    @property
    def name(self) -> str:
        return f"{self.number + 1}of{self.of}" if self.number < self.of else f"head{self.of}"

    def blocks(self, depth: int) -> range:
        return range(depth * self.number // self.of, min(depth, depth * (self.number + 1) // self.of))
