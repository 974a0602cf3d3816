"""This module draws the test images, each a row of coloured shapes, and words the question and the true answer."""

from typing import NamedTuple

import numpy as np

from quantmill.evaluate.likelihood import common_length
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer
from quantmill.runtimes.llamacpp.projector import MARKER, Pixels

QUESTION = "Describe the shapes in this image, from left to right."
CAPTION_TOKENS = 32

# A wide image is cut into few tiles, and the usual sizes of a patch divide these sides.
_SIDE, _SHAPES = 224, 4
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 20),
    "purple": (130, 40, 170),
    "orange": (250, 130, 10),
}
_BACKGROUNDS = {"white": 255, "black": 0}


class Picture(NamedTuple):
    pixels: Pixels
    caption: str


def draw(number: int) -> Picture:
    """Return the picture with this number. Its background is not that of the one before."""
    y, x = np.mgrid[-1.3 : 1.3 : _SIDE * 1j, -1.3 : 1.3 : _SIDE * 1j]
    masks = {
        "circle": x**2 + y**2 <= 1,
        "square": np.maximum(abs(x), abs(y)) <= 0.9,
        "triangle": (2 * abs(x) <= y + 1) & (y <= 1),
        "diamond": abs(x) + abs(y) <= 1,
        "cross": (np.minimum(abs(x), abs(y)) <= 0.3) & (np.maximum(abs(x), abs(y)) <= 1),
    }
    background, random = list(_BACKGROUNDS)[number % 2], np.random.RandomState(number)  # Its stream never changes.
    pixels, names = np.full((_SIDE, _SHAPES * _SIDE, 3), _BACKGROUNDS[background], np.uint8), []
    shapes, colours = (random.permutation(list(kinds))[:_SHAPES] for kinds in (masks, COLOURS))
    for cell, shape, colour in zip(np.split(pixels, _SHAPES, axis=1), shapes, colours, strict=True):
        cell[masks[shape]] = COLOURS[colour]
        names.append(f"{'an' if colour[0] in 'aeiou' else 'a'} {colour} {shape}")
    caption = (
        f"The image shows {', '.join(names[:-1])} and {names[-1]}, on a {background} background. "
        f"The {shapes[0]} is on the left, and the {shapes[-1]} is on the right."
    )
    return Picture(pixels, caption)


class ImageQuestion(NamedTuple):
    text: str  # This has libmtmd's marker in the place of the image.
    placeholder: str | None  # The chat template writes this there, if it knows images.
    add_special: bool


def question(tokenizer: Tokenizer) -> ImageQuestion:
    """Return the prompt that asks about an image, as the model's chat template writes it."""
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    try:
        shown, blind = (
            tokenizer.render([{"role": "user", "content": content}], prompt=True) if tokenizer.has_template else ""
            for content in (parts, parts[1:])
        )
    except RejectedConversationError:
        shown = blind = ""
    (before, _, after), plain = shown.partition(QUESTION), blind.partition(QUESTION)[0]
    start = common_length(before.encode(), plain.encode())
    opening, placeholder = before.encode()[:start].decode(errors="ignore"), before.encode()[start:]
    if not placeholder or str(parts[0]) in shown:  # A template for plain text prints the list.
        return ImageQuestion(f"{MARKER}{QUESTION}\n", None, add_special=True)
    has_bos = tokenizer.bos is not None and opening.startswith(tokenizer.decode([tokenizer.bos]).strip())
    return ImageQuestion(opening + MARKER + QUESTION + after, before.removeprefix(opening), not has_bos)


def caption_tokens(tokenizer: Tokenizer, picture: Picture, prompt: str) -> list[int]:
    return tokenizer.text(" " * prompt.endswith(":") + picture.caption)[:CAPTION_TOKENS]
