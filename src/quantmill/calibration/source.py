"""A calibration runs a transformers model on windows of tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

if TYPE_CHECKING:
    from quantmill.model.streamed import StreamedModel


class ModelAndText(NamedTuple):
    folder: Path
    windows: Sequence[Sequence[int]]
    trust_remote_code: bool = False
    images: NDArray[Any] | None = None  # The windows' negative ids stand for these embeddings.

    def model(self) -> "StreamedModel":
        from quantmill.model.streamed import StreamedModel  # Most roundings have no use for transformers.
        from quantmill.quant.precision import usual_device

        model = StreamedModel(self.folder, trust_remote_code=self.trust_remote_code, device=usual_device(), exact=False)
        model.images = self.images
        return model
