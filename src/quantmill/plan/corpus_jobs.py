"""This module sizes a model's corpora, and adds the jobs that build them."""

from collections.abc import Iterable, Mapping
from typing import Any

from quantmill.config import builtin_corpora
from quantmill.config.accuracy import DEFAULT_LONG_LENGTH
from quantmill.config.corpora import CONVERSATION_LENGTH, DEFAULT_LENGTH, Corpus
from quantmill.errors import QuantmillError
from quantmill.jobs.graph import PlannedModel
from quantmill.records.jobs import Link


class CorpusJobs:
    def __init__(self, model: PlannedModel, used: Mapping[str, Corpus]) -> None:
        self._model, self._used, self._context = model, used, model.pin.shape.context
        self._config, self._pins = model.plan.config, model.plan.pins
        # A model that needs a stand-in is too large for the GPUs, so it writes and reads as slowly as on a CPU.
        usual = None if model.config.stand_in else self._pins.lock.text_budget
        self._budget = self._config.text_budget or usual or "cpu"
        self._evaluation = {
            name: corpus.model_copy(update={"length": min(filter(None, (corpus.length, self._context)))})
            for name, corpus in builtin_corpora.evaluation(self._budget).items()
        }
        self.sized = {name: self._sized(name, corpus) for name, corpus in used.items()}

    def add(self, name: str) -> Link:
        """Add the jobs of a corpus that the config uses."""
        model, corpus, given = self._model, self.sized[name], self._used[name]
        settings = self._settings(name, corpus)
        if digest := self._pins.carried.get((model.name, name)):
            vocabulary = {"engine": model.engine} if model.pin.is_gguf else {}
            settings["carried"] = [self._config.carried, digest]
            return model.add("corpus", [name], settings, weights=model.weights, **vocabulary)
        if self._is_default_evaluation(name):
            sets = {other: self._settings(other, own) for other, own in self._evaluation.items()}
            whole = model.add("evaluation_text", [], sets, weights=model.weights, **model.runnable())
            return model.add("corpus", [name], settings | {"part": True}, documents=whole)
        if builtin_corpora.has_mix(given):
            settings["fill"] = True
        if corpus.score == "replies" and "samples" not in given.model_fields_set:
            settings["most_tokens"] = builtin_corpora.CONVERSATION_TOKENS[self._budget]
        return self._add_built(name, name, corpus, settings)

    def add_training(self, calibration: str, tokens: int) -> Link:
        corpus = builtin_corpora.for_training(self.sized[calibration], tokens, self._context)
        settings = self._settings(calibration, corpus) | {"fill": True}
        return self._add_built(f"{calibration}@training-{corpus.samples}", calibration, corpus, settings)

    def may_overlap(self, name: str, calibrations: Iterable[str]) -> bool:
        """The default evaluation shares no prompt or passage with a calibration that takes no built-in `test` text."""
        sources = [source for other in calibrations for source in self._used[other].sources]
        return not self._is_default_evaluation(name) or any(own.builtin and own.split == "test" for own in sources)

    def _is_default_evaluation(self, name: str) -> bool:
        return name in self._evaluation and name not in self._config.corpora

    def _sized(self, name: str, corpus: Corpus) -> Corpus:
        if self._is_default_evaluation(name):
            return self._evaluation[name]
        is_unsized = not corpus.model_fields_set & {"samples", "length"} and corpus.score == "all"
        if builtin_corpora.has_mix(corpus) and is_unsized:
            width = self._model.pin.shape.hidden_size
            corpus = builtin_corpora.sized_for_calibration(corpus, self._budget, width, self._context)
        return builtin_corpora.with_parts(corpus)

    def _settings(self, name: str, corpus: Corpus) -> dict[str, Any]:
        asked, where = corpus.length, f"corpora.{name}"
        usual = CONVERSATION_LENGTH if corpus.score == "replies" else DEFAULT_LENGTH
        long = self._config.evaluate.long_context
        if long and name == long.built_name:
            asked, usual, where = long.length, DEFAULT_LONG_LENGTH, "evaluate.long_context"
        length = asked or min(usual, self._context or usual)
        if self._context and length > self._context:
            raise QuantmillError(
                f"{where}.length: {length} tokens is more than the {self._context} of {self._model.name}'s context; "
                "lower it"
            )
        # Without its defaults a setting keeps its fingerprint when a later version adds a key.
        return {"corpus": corpus.model_dump(exclude_defaults=True), "length": length}

    def _add_built(self, key: str, name: str, corpus: Corpus, settings: dict[str, Any]) -> Link:
        """Add the jobs that build the corpus `key` from the sources that are pinned under `name`."""
        model, given = self._model, self._used[name]
        pinned = {"commits": self._pins.commits.get(name, {}), "contents": self._pins.contents.get(name, {})}
        # Models share their documents unless their sizes differ.
        shared = key + f"@{corpus.samples}" * (corpus.samples != given.samples)
        shared += f"@{corpus.length}" * (corpus.length != given.length)
        documents = model.plan.add("documents", [shared], {"corpus": settings["corpus"]} | pinned)
        generates = any(source.builtin == "generated" for source in corpus.sources)
        writer = model.runnable() if generates or model.pin.is_gguf else {}
        return model.add("corpus", [key], settings, documents=documents, weights=model.weights, **writer)
