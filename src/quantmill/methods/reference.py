"""The GGUF that variants come from is made a single file, which ends a turn where its template does."""

from pathlib import Path

from quantmill.config.metadata import TEMPLATE_KEY
from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header
from quantmill.model import folder
from quantmill.model.tokenizer import Tokenizer, without_swallowed_space
from quantmill.runtimes.llamacpp import converter, gguf_files
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.library import Library, open_library

# llama.cpp stops at the token of each of these keys, which are for the end of a turn, of a message, and for padding.
_TURN_KEY, _MESSAGE_KEY, _PADDING_KEY = (f"tokenizer.ggml.{name}_token_id" for name in ("eot", "eom", "fim_pad"))


def check_source(engine: Engine, source: Path) -> None:
    """Refuse a GGUF that is cut short, is no decoder, or is unknown to the engine."""
    names = {tensor.name for tensor in gguf_files.check_whole(engine, source)}
    metadata = gguf_header.read(source).metadata()
    kind = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model" or kind == "clip":
        what = metadata.get("general.type", "projector")
        raise QuantmillError(f"{source.name} is a GGUF of the type {what}, not a model; name the model's own file")
    encodes = metadata.get(f"{kind}.attention.causal") is False or metadata.get(f"{kind}.pooling_type")
    if encodes or any(name.startswith("enc.") for name in names):
        raise folder.not_a_decoder(source.name, f"an encoder or embedding model ({kind})")
    try:
        with open_library(engine.layout) as library:
            library.call("load_vocabulary", str(source))
    except QuantmillError as error:
        if not any(words in str(error) for words in ("unknown model architecture", "unknown pre-tokenizer")):
            raise
        raise QuantmillError(
            f"llama.cpp {engine.version} does not know the model in {source.name} ({error}); "
            f"{converter.newer_engine(engine)}"
        ) from error


def settle(engine: Engine, source: Path, target: Path, tokenizer: Tokenizer) -> list[str]:
    """Write the reference and return its repairs. `target` may be `source`, and links to it if nothing changes."""
    with open_library(engine.layout) as library:
        values, repairs = end_repairs(library, source, tokenizer)
    if values or gguf_files.is_split(source):
        gguf_files.rewrite(engine, source, target, values)
    elif target != source:
        target.symlink_to(source)
    return repairs


def end_repairs(library: Library, path: Path, tokenizer: Tokenizer) -> tuple[dict[str, int | str], list[str]]:
    """Return the metadata that makes a GGUF end its turns properly, and a description of each repair."""
    library.call("load_vocabulary", str(path))
    values, repairs = dict[str, int | str](), []
    if library.call("appends_eos"):
        values["tokenizer.ggml.add_eos_token"] = False
        repairs.append("its tokenizer puts EOS after every prompt, which is turned off")
    taken, ends = gguf_header.read(path).entries, set(library.call("ends_generation"))
    free = [key for key in (_TURN_KEY, _MESSAGE_KEY, _PADDING_KEY) if key not in taken]
    markers = tokenizer.turn_ends()
    if markers and not ends.intersection(markers):
        ends.add(markers[0])
        outcome = _make_end(markers[0], free, values)
        repairs.append(f"its chat template ends a turn with {tokenizer.decode(markers[:1])}, {outcome}")
    free.sort(key=lambda key: key != _MESSAGE_KEY)  # llama.cpp may have found the end of a turn by its text.
    for token in tokenizer.stop_tokens():
        if token not in ends:
            outcome = _make_end(token, free, values)
            repairs.append(f"its settings end generation at {tokenizer.decode([token])!r} ({token}), {outcome}")
    if template := _template_without_swallowed_space(library, tokenizer):
        values[TEMPLATE_KEY] = template
        repairs.append(
            "its chat template has whitespace that tokens with lstrip or rstrip swallow in transformers but not in "
            "llama.cpp, which is taken out"
        )
    return values, repairs


def _make_end(token: int, free: list[str], values: dict[str, int | str]) -> str:
    """Give a token the next free key at which llama.cpp stops, and say what came of it."""
    if not free:
        return "at which llama.cpp will not stop, since the GGUF has no key left for it"
    values[free.pop(0)] = token
    return "which is made to stop it"


def _template_without_swallowed_space(library: Library, tokenizer: Tokenizer) -> str | None:
    """Return a template that is the same to the source's tokenizer, if llama.cpp needs it to give the same tokens."""
    if not (tokenizer.template and (tokens := tokenizer.stripping_tokens())):
        return None
    eos = "" if tokenizer.eos is None else tokenizer.decode([tokenizer.eos])
    template = without_swallowed_space(tokenizer.template, tokens, eos)
    before, after = tokenizer.sample_chat(), tokenizer.sample_chat(template)
    is_same = tokenizer.encode(before, special=False) == tokenizer.encode(after, special=False)
    matters = library.call("tokenize", before, False) != library.call("tokenize", after, False)
    return template if is_same and matters else None
