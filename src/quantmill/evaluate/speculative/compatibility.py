"""This module refuses a draft that cannot serve a model, from the small files of the two alone."""

from itertools import zip_longest

from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.lock import ModelPin

_MOST_SIZE_GAP, _FIRST_COMPARED = 128, 5  # llama.cpp allows this much padding, and lets the first tokens differ.
_PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def mismatch(target: ModelPin, draft: ModelPin) -> str | None:
    """Say how two vocabularies differ. Those that only a GGUF or a missing file holds are left to the engine."""
    sizes = target.shape.vocab_size, draft.shape.vocab_size
    if sizes[0] and sizes[1] and abs(sizes[0] - sizes[1]) > _MOST_SIZE_GAP:
        return f"they have {sizes[0]} and {sizes[1]} tokens"
    for name, read in (("tokenizer.json", _tokens_of_json), ("tokenizer.model", _tokens_of_sentencepiece)):
        if name in target.files and name in draft.files:
            if target.files[name].sha256 and target.files[name] == draft.files[name]:
                return None
            pairs = enumerate(zip_longest(read(target), read(draft)))
            differing = (each for each in pairs if each[0] >= _FIRST_COMPARED and each[1][0] != each[1][1])
            index, (ours, theirs) = next(differing, (None, (None, None)))
            if index is not None and index < min(size or index + 1 for size in sizes):
                return f"token {index} is {ours or 'unused'!r} in one and {theirs or 'unused'!r} in the other"
            return None
    return None


def _tokens_of_json(pin: ModelPin) -> list[str | None]:
    content = folder.read_json(folder.locate(pin, ["tokenizer.json"]) / "tokenizer.json")
    stored = content.get("model", {}).get("vocab", {})
    named = (
        {at: word for word, at in stored.items()} if isinstance(stored, dict) else dict(enumerate(w for w, _ in stored))
    )
    named |= {added["id"]: added["content"] for added in content.get("added_tokens", ())}
    return [named.get(index) for index in range(len(named))]


def _tokens_of_sentencepiece(pin: ModelPin) -> list[str | None]:
    import sentencepiece

    path = folder.locate(pin, ["tokenizer.model"]) / "tokenizer.model"
    try:
        model = sentencepiece.SentencePieceProcessor(str(path))
    except (OSError, RuntimeError) as error:
        raise QuantmillError(f"{path} is no SentencePiece model; add the model's tokenizer.json") from error
    return [model.id_to_piece(index) for index in range(len(model))]


def may_predict(pin: ModelPin) -> bool:
    """Say whether a model's config declares prediction layers. Qwen3-Next has one without saying so."""
    if pin.is_gguf:
        return True
    config = folder.text_config(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))
    return any(map(config.get, _PREDICTION_KEYS)) or config.get("model_type") == "qwen3_next"
