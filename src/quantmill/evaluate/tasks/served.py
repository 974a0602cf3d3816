"""This lm-eval model has vLLM score and generate. Its requests are the same tokens that any runtime gets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from quantmill.backends import vllm
from quantmill.backends.transformers import read_tokenizer
from quantmill.evaluate.completion import Completion, Prompt
from quantmill.evaluate.likelihood import Likelihood, LikelihoodRequest
from quantmill.evaluate.tasks.model import TokenLM
from quantmill.jobs.harness import Job
from quantmill.records.results import WeightsResult
from quantmill.runtimes.vllm import client

_SEQUENCES = 64


class ServedLM(TokenLM):
    def __init__(self, job: Job) -> None:
        trusted = job.result("weights", WeightsResult).trust_remote_code
        super().__init__(*read_tokenizer(str(job.file("file")), trust_remote_code=trusted))
        self._job = job
        self.max_length -= 1  # vLLM also reads the last token of a text that it scores.

    def _likelihoods(self, requests: Sequence[LikelihoodRequest]) -> Iterator[tuple[int, Likelihood]]:
        length = 1 + max(len(request.tokens) for request in requests)
        with vllm.load(self._job, length, _SEQUENCES, scores=True) as loaded:
            for output in loaded.client.run((client.scoring(request.tokens, 1) for request in requests), _SEQUENCES):
                request = requests[output.request]
                log_probs = output.prompt_scores(len(request.tokens) - 1)[1][len(request.tokens) - 1 - request.scored :]
                is_greedy = bool((log_probs[:, 0] >= log_probs[:, 1]).all())
                yield output.request, Likelihood(float(log_probs[:, 0].sum()), is_greedy)

    def _answers(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Completion]]:
        length = max(len(prompt.tokens) + prompt.max_tokens for prompt in prompts)
        written = defaultdict[int, list[int]](list)
        with vllm.load(self._job, length, _SEQUENCES, scores=False) as loaded:
            for output in loaded.client.run(map(self._request, prompts, range(len(prompts))), _SEQUENCES):
                stops, tokens = prompts[output.request].stops, written[output.request]
                is_stopped = False
                for token in output.tokens[:-1] if output.finish == "stop" else output.tokens:
                    tokens.append(token)
                    if is_stopped := bool(stops and stops(tokens)):
                        loaded.client.abort(output.request)
                        break
                if is_stopped or output.finish:
                    yield output.request, Completion(written.pop(output.request), is_stopped or output.finish == "stop")

    def _request(self, prompt: Prompt, index: int) -> client.VllmRequest:
        ends = [token for token in [self.eot_token_id] if token is not None]
        sampling = {"max_tokens": prompt.max_tokens, "stop_token_ids": ends, "seed": index}
        return client.VllmRequest(prompt.tokens, sampling | prompt.sampling._asdict())
