"""Converters read a SentencePiece vocabulary from files that transformers 5 no longer saves, so these are restored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmill.model import folder, trainer_faults, weight_files

_MODEL, _CONFIG = "tokenizer.model", "tokenizer_config.json"
_GPT2 = "GPT2Tokenizer"
_RENAMED = f"its tokenizer_class would make the converter look for a {_MODEL}, so that is told {_GPT2}"
_REBUILT = f"it has no {_MODEL}, from which llama.cpp takes the order of merges, so that is rebuilt from tokenizer.json"
_UNLISTED = "only its tokenizer.json lists the added token {token}, so the converter is given that too"


def missing_files(source: Path) -> tuple[dict[str, bytes], list[str]]:
    """Return the files that a converter needs to agree with a model's tokenizer.json, and describe each repair."""
    tokenizer, config = (folder.read_json_if_any(source / name) for name in ("tokenizer.json", _CONFIG))
    family = str(folder.read_json(source / "config.json").get("model_type"))
    if family == "phi3" and _is_unnamed_gpt2(tokenizer, config) and not (source / _MODEL).exists():
        return {_CONFIG: json.dumps(config | {"tokenizer_class": _GPT2}).encode()}, [_RENAMED]
    if not _is_sentencepiece(tokenizer) or family.startswith("gemma4"):  # Gemma 4's converter reads tokenizer.json.
        return {}, []
    restored, repairs, changed = dict[str, bytes](), [], dict(config)
    if (source / _MODEL).exists():
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

        try:
            model = _empty_model().FromString((source / _MODEL).read_bytes())
        except DecodeError as error:
            raise weight_files.not_whole(source / _MODEL, "SentencePiece") from error
    else:
        model = _rebuilt(tokenizer)
        restored[_MODEL] = model.SerializeToString()
        repairs.append(_REBUILT)
        trainer_faults.mend_tokenizer_config(changed)
        changed.setdefault("add_prefix_space", _adds_prefix_space(tokenizer, config))

    listed = config.get("added_tokens_decoder") or {}
    known = {(index, piece.piece) for index, piece in enumerate(model.pieces)}
    known |= {(index, text) for text, index in folder.read_json_if_any(source / "added_tokens.json").items()}
    unlisted = {
        str(token["id"]): token
        for token in tokenizer.get("added_tokens", ())
        if str(token["id"]) not in listed and (token["id"], token["content"]) not in known
    }
    if unlisted:
        changed["added_tokens_decoder"] = listed | unlisted
        repairs.append(_UNLISTED.format(token=next(iter(unlisted.values()))["content"]))
    if changed != config:
        restored[_CONFIG] = json.dumps(changed).encode()
    return restored, repairs


def _is_sentencepiece(tokenizer: Mapping[str, Any]) -> bool:
    """Say whether a tokenizer.json merges characters across a whole text, and falls back on bytes."""
    model, steps = tokenizer.get("model") or {}, _steps(tokenizer, "pre_tokenizer")
    splits_words = any(step["type"] != "Metaspace" and step.get("pattern") != {"String": " "} for step in steps)
    return model.get("type") == "BPE" and bool(model.get("byte_fallback")) and not splits_words


def _is_unnamed_gpt2(tokenizer: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Say whether a tokenizer works on bytes, as Phi-4's does, without the class that its converter knows that by."""
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(tokenizer, "pre_tokenizer"))
    return is_byte_level and config.get("tokenizer_class") != _GPT2


def _adds_prefix_space(tokenizer: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    if str(config.get("tokenizer_class")).startswith("Llama"):  # This class ignores what tokenizer.json says.
        return True
    steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme") in ("always", "first") for step in steps)


def _steps(tokenizer: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    """List what a tokenizer.json does in a stage, which may be nothing, one step or a sequence."""
    if not (step := tokenizer.get(stage)):
        return []
    return list(step.get("normalizers", step.get("pretokenizers", [step])))


def _empty_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2  # Most plans have no use for it.

    return sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]


def _rebuilt(tokenizer: Mapping[str, Any]) -> Any:
    """Return a SentencePiece model in which the piece of an earlier merge has a higher score."""
    bpe, model = tokenizer["model"], _empty_model()
    kinds = model.SentencePiece
    ranks: dict[str, int] = {}
    for pair in bpe["merges"]:
        ranks.setdefault("".join(pair.split(" ") if isinstance(pair, str) else pair), len(ranks))
    texts = {index: text for text, index in bpe["vocab"].items()}
    types = {
        token["id"]: kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        for token in tokenizer.get("added_tokens", ())
    }
    types[bpe["vocab"].get(bpe.get("unk_token") or "<unk>")] = kinds.UNKNOWN
    first_byte = bpe["vocab"].get("<0x00>")
    for byte in range(256) if first_byte is not None else ():  # Gemma's tokenizer.json spells the tab's byte as a tab.
        index = bpe["vocab"].get(f"<0x{byte:02X}>", first_byte + byte)
        texts[index], types[index] = f"<0x{byte:02X}>", kinds.BYTE

    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = first_byte is not None
    for index in range(max(texts) + 1):
        text = texts.get(index, f"[PAD{index}]")
        model.pieces.add(piece=text, score=-ranks.get(text, len(ranks)), type=types.get(index, kinds.NORMAL))
    return model
