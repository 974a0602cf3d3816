"""This lm-eval model runs on any runtime. It turns a request into the same tokens as lm-eval's `hf` model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.evaluate import completion, likelihood
from quantmill.evaluate.likelihood import Likelihood, LikelihoodRequest
from quantmill.maths.next_token import Sampling
from quantmill.model.tokenizer import Messages, RejectedConversationError, Tokenizer
from quantmill.runtimes.runtime import Opener

BOS_POLICY = "tokenizer"  # A prompt starts with BOS where the model's tokenizer adds one, and never with two.

_SAMPLED_TOP_K = 50  # This is transformers' default.
_IDLE_OPTIONS = {"num_beams": 1, "num_return_sequences": 1, "n": 1, "presence_penalty": 0, "frequency_penalty": 0}


class TokenLM(TemplateLM):  # type: ignore[misc]
    """This turns lm-eval's requests into tokens, and a subclass answers them."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        super().__init__()
        self._tokenizer, self.max_length = tokenizer, max_length
        self.drops_system = False  # This says whether the chat template has left out a system turn.

    @abstractmethod
    def _likelihoods(self, requests: Sequence[LikelihoodRequest]) -> Iterator[tuple[int, Likelihood]]:
        """Yield each request's index and result, in any order."""

    @abstractmethod
    def _answers(self, prompts: Sequence[completion.Prompt]) -> Iterator[tuple[int, completion.Completion]]:
        """Yield each prompt's index and answer, in any order."""

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int | None:
        return self._tokenizer.eos if self._tokenizer.declared_bos is None else self._tokenizer.declared_bos

    @property
    def tokenizer_name(self) -> str:
        return "quantmill"

    @property
    def adds_bos(self) -> bool:
        return self._tokenizer.bos is not None

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_options: Any) -> list[int]:
        return self._tokenizer.encode(string, special=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        if not self._tokenizer.has_template:
            raise QuantmillError("the model has no chat template; run the task without `chat_template`")
        options: dict[str, Any] = {"prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            rendered = self._tokenizer.render(chat_history, **options)
        except RejectedConversationError:  # lm-eval's `hf` model also tries again without the system turn.
            rendered = self._tokenizer.render([turn for turn in chat_history if turn["role"] != "system"], **options)
        systems = (turn["content"].strip() for turn in chat_history if turn["role"] == "system")
        self.drops_system |= any(text not in rendered for text in systems)
        return rendered

    def is_cut(self, context: str, rest: Any = None) -> bool:
        """Say whether the request with these arguments loses its start, for want of context."""
        if rest is None:
            return False
        text, room = (context + rest, self.max_length + 1) if isinstance(rest, str) else (context, self._room(rest))
        return len(text.encode()) >= room and len(self.tok_encode(text)) > room

    def is_merged(self, context: str, rest: Any = None) -> bool:
        """Say whether the request with these arguments has a token that spans the end of its prompt."""
        joined = isinstance(rest, str) and context[-1:].strip() and rest[:1].strip()
        return bool(joined and self._encode_pair(context, rest)[0] != self.tok_encode(context))

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Split a text's tokens after its prompt's. If a token spans both parts, split before it, so it is scored."""
        prompt, rest = super()._encode_pair(context, continuation)
        if rest and (context[-1].isspace() or continuation[:1].isspace()):
            return prompt, rest  # At a space this stays as in `hf`, so that published scores compare.
        if not continuation and not context[-1].isspace():
            raise QuantmillError(f"the item that ends in {context[-60:]!r} has an empty choice or answer; correct it")
        whole = self.tok_encode(context + continuation)
        common = min(likelihood.common_length(prompt, whole), len(whole) - 1)
        return whole[:common] or [self.prefix_token_id or 0], whole[common:]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_options: Any) -> list[tuple[float, bool]]:
        def keep(index: int, found: Likelihood) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[index][0], tuple(found))

        return [(found.log_prob, found.greedy) for found in self._score([pair for _, *pair in requests], keep)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, pairs, totals = [], [], [0.0] * len(requests)
        waiting = [0] * len(requests)
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                pairs.append(make_disjoint_window(window))
                waiting[index] += 1

        def keep(index: int, found: Likelihood) -> None:
            totals[owner := owners[index]] += found.log_prob
            waiting[owner] -= 1
            if not waiting[owner]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[owner].args, totals[owner])

        self._score(pairs, keep)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        if not requests:
            return []
        prompts, texts = [self._prompt(*request.args) for request in requests], [""] * len(requests)
        for index, answer in tqdm(self._answers(prompts), "Generating", len(prompts), unit="answer"):
            text, arguments = self._tokenizer.decode(answer.tokens, special=False), requests[index].args
            texts[index] = postprocess_generated_text(text, normalize_gen_kwargs(arguments[1])["until"], None)
            self.cache_hook.add_partial("generate_until", arguments, texts[index])
        return texts

    def _score(self, pairs: Sequence[Any], keep: Callable[[int, Likelihood], None]) -> list[Likelihood]:
        requests = [LikelihoodRequest((context + rest)[-self.max_length - 1 :], len(rest)) for context, rest in pairs]
        if any(request.scored >= len(request.tokens) for request in requests):
            raise QuantmillError(f"an answer leaves no context in the model's {self.max_length} tokens; shorten it")
        if not requests:
            return []
        results = {}
        for index, found in tqdm(self._likelihoods(requests), "Scoring", len(requests), unit="request"):
            keep(index, found)
            results[index] = found
        return [results[index] for index in range(len(requests))]

    def _room(self, given: Mapping[str, Any]) -> int:
        return self.max_length - int(normalize_gen_kwargs(given)["max_gen_toks"])

    def _prompt(self, context: str, given: Mapping[str, Any]) -> completion.Prompt:
        options, room = dict(normalize_gen_kwargs(given)), self._room(given)
        most, stops = options.pop("max_gen_toks"), [stop for stop in options.pop("until") if stop]
        if room < 1:
            raise QuantmillError(f"answers of {most} tokens fill the model's {self.max_length}; lower `max_tokens`")
        defaults: dict[str, Any] = {"temperature": 1.0, "top_k": _SAMPLED_TOP_K} if options.pop("do_sample") else {}
        sampling = Sampling(**defaults | {key: options.pop(key) for key in Sampling._fields if key in options})
        if unknown := [key for key, value in options.items() if value != _IDLE_OPTIONS.get(key)]:
            raise QuantmillError(f"generation_kwargs.{unknown[0]} is not supported; remove it from the task")
        tail = max((len(stop.encode()) for stop in stops), default=0) + 1  # A token holds at least one byte.

        def stopped(tokens: Sequence[int]) -> bool:
            text = self._tokenizer.decode(tokens[-tail:])
            return any(stop in text for stop in stops)

        tokens = self.tok_encode(context)[-room:] or [self.prefix_token_id or 0]
        return completion.Prompt(tokens, most, sampling, stopped if stops else None)


class RuntimeLM(TokenLM):
    def __init__(self, opener: Opener, tokenizer: Tokenizer, max_length: int, sequences: int | None = None) -> None:
        super().__init__(tokenizer, max_length)
        self._open, self._sequences = opener, sequences

    def _likelihoods(self, requests: Sequence[LikelihoodRequest]) -> Iterator[tuple[int, Likelihood]]:
        with self._open(room := likelihood.cache_size_for(requests, self._sequences)) as runtime:
            yield from likelihood.score(runtime, requests, room)

    def _answers(self, prompts: Sequence[completion.Prompt]) -> Iterator[tuple[int, completion.Completion]]:
        with self._open(room := completion.cache_size_for(prompts, self._sequences)) as runtime:
            ends = runtime.end_tokens() | {token for token in [self.eot_token_id] if token is not None}
            yield from completion.complete(runtime, prompts, room, ends)
