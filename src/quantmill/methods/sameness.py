"""These checks say how someone else's file differs from the model that it should be a variant of."""

from collections.abc import Mapping

from quantmill.errors import QuantmillError
from quantmill.records.lock import GGUF_SHAPE, Shape
from quantmill.records.outline import Outline


def refuse(source: str, model: str, difference: str | None) -> None:
    if difference:
        raise QuantmillError(f"{source} is not a variant of {model}: {difference}; name one that is")


def shape_of(outline: Outline) -> Shape:
    sizes = {"layers": outline.loaded_layers, "hidden_size": outline.number("embedding_length")}
    return GGUF_SHAPE.model_copy(update=sizes | {"vocab_size": outline.vocabulary})


def of_shapes(theirs: Shape, ours: Shape) -> str | None:
    """Compare what both shapes state. The text model of a multimodal one goes by another architecture's name."""
    is_named = not (theirs.towers or ours.towers or GGUF_SHAPE.architecture in (theirs.architecture, ours.architecture))
    pairs = {
        "its architecture is {}": (theirs.architecture, ours.architecture) if is_named else (None, None),
        "it has {} blocks": (theirs.layers, ours.layers),
        "its hidden size is {}": (theirs.hidden_size, ours.hidden_size),
        "its vocabulary has {} tokens": (theirs.vocab_size, ours.vocab_size),
    }
    for words, (their_value, our_value) in pairs.items():
        if their_value and our_value and their_value != our_value:
            return f"{words.format(their_value)}, not {our_value}"
    return None


def of_tokens(theirs: Mapping[int, str], ours: Mapping[int, str]) -> str | None:
    """Compare the ordinary tokens. Publishers often rename the special ones, which changes no logit."""
    differing = (token for token in sorted(theirs.keys() & ours.keys()) if theirs[token] != ours[token])
    if (token := next(differing, None)) is None:
        return None
    return f"it has another vocabulary, in which token {token} is {theirs[token]!r}, not {ours[token]!r}"


def of_ggufs(theirs: Outline, ours: Outline) -> str | None:
    """Compare two GGUFs. Converters write different tensors, so only those that both have count."""
    if theirs.architecture != ours.architecture:
        return f"its architecture is {theirs.architecture}, not {ours.architecture}"
    shapes = {tensor.name: tensor.shape for tensor in ours.tensors}
    reshaped = (f"its {t.name} has another shape" for t in theirs.tensors if shapes.get(t.name, t.shape) != t.shape)
    return of_shapes(shape_of(theirs), shape_of(ours)) or next(reshaped, None)
