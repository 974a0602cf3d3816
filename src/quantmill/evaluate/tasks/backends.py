"""An lm-eval model of a GGUF on libllama, or of safetensors on transformers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from quantmill.errors import QuantmillError, one_line
from quantmill.model.tokenizer import Tokenizer
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from quantmill.runtimes.runtime import CacheSize, Opener, Runtime


@contextmanager
def on_llama(engine: Engine, path: Path, *, cache_type: str = "f16") -> Iterator[tuple[Opener, Tokenizer, int]]:
    """The arguments of a `RuntimeLM`. The file's own tokenizer and chat template are used."""

    @contextmanager
    def opener(room: CacheSize) -> Iterator[Runtime]:
        sizes = {"length": room.tokens, "sequences": room.sequences}
        with open_runtime(engine, path, **sizes, shared=True, check=False, cache_type=cache_type) as runtime:
            yield runtime

    with open_vocabulary(engine, path) as vocabulary:
        yield opener, Tokenizer(vocabulary), vocabulary.context


@contextmanager
def on_transformers(source: str, *, dtype: str, trust_remote_code: bool) -> Iterator[tuple[Opener, Tokenizer, int]]:
    from lm_eval.models.utils import resolve_max_length
    from transformers import AutoConfig, AutoTokenizer

    from quantmill.runtimes.transformers import loading
    from quantmill.runtimes.transformers.runtime import TransformersRuntime

    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise QuantmillError(f"cannot load {source} ({one_line(error)}); name a GGUF, a folder or a Hub id") from error
    loaded = TransformersRuntime(loading.load(source, dtype=dtype, trust_remote_code=trust_remote_code))
    yield lambda _room: nullcontext(loaded), Tokenizer(tokenizer), resolve_max_length(config, tokenizer)
