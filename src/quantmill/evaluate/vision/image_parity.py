"""This module checks that a GGUF with its projector sees an image as the source does in transformers.

The two resize an image with different filters, so their logits never agree as closely as they do on text. The error is
therefore held against the change that other shapes on the same background make.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from quantmill.errors import one_line
from quantmill.evaluate import parity
from quantmill.evaluate.vision import pictures
from quantmill.model import folder, tokenizer
from quantmill.model.streamed import StreamedModel
from quantmill.records.results import WeightsResult
from quantmill.records.vision import ImageCheck
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.projector import MARKER, open_viewer

MOST_SHARE = 0.5  # The error may be this share of what another image changes.


def check(engine: Engine, gguf: Path, projectors: list[Path], model: WeightsResult, name: str) -> ImageCheck:
    """Load every projector, and compare the first with transformers."""
    words, shown, other = tokenizer.load(model, name), pictures.draw(0), pictures.draw(2)
    asked = pictures.question(words)
    caption = pictures.caption_tokens(words, shown, asked.text)
    with open_viewer(engine, gguf, asked.text, add_special=asked.add_special) as viewer:
        for path in reversed(projectors):
            viewer.use(path)
        converted = np.concatenate(list(viewer.logits_after(shown.pixels, viewer.encode(shown.pixels), caption)))
    with folder.view(model, name, weights=True) as files:
        try:
            processor = transformers.AutoProcessor.from_pretrained(files, trust_remote_code=model.trust_remote_code)
            text = asked.text.replace(MARKER, asked.placeholder or processor.image_token)
            options = {"return_tensors": "pt", "add_special_tokens": asked.add_special}
            inputs = [processor(text=text, images=[each.pixels], **options) for each in (shown, other)]
        except (ValueError, ImportError, OSError, TypeError, AttributeError) as problem:
            return ImageCheck(unchecked=f"transformers cannot prepare an image for it ({one_line(problem)})")
        source = StreamedModel(files, trust_remote_code=model.trust_remote_code)
        original, changed = (_logits(source, dict(each), caption) for each in inputs)
    shared = min(original.shape[1], converted.shape[1], words.size)
    error, effect = (
        float(parity.logit_errors(original[:, :shared], logits[:, :shared]).mean()) for logits in (converted, changed)
    )
    found = ImageCheck(logit_error=error, image_effect=effect)
    if error <= max(MOST_SHARE * effect, parity.LEAST_LIMIT):
        return found
    why = f"after an image its logits differ from transformers' by {error:.1%}, where another image makes {effect:.1%}"
    return found.model_copy(update={"mismatch": why})


def _logits(source: StreamedModel, inputs: dict[str, Any], caption: list[int]) -> Any:
    """Return the logits after each token of the caption, which follows the processor's prompt as plain text."""
    prompt = inputs.pop("input_ids")
    inputs.pop("attention_mask", None)
    for key, value in inputs.items():
        if torch.is_tensor(value) and value.shape == prompt.shape:  # This marks the tokens that belong to the image.
            inputs[key] = torch.nn.functional.pad(value, (0, len(caption)))
    return source.logits(prompt[0].tolist() + caption, media=inputs)[-len(caption) :]
