"""This module makes a catalog of large models to test the site on, with true sizes and made-up measurements."""

import math
from dataclasses import dataclass

import numpy as np

from quantmill.catalog import fits, site
from quantmill.config import hardware, models
from quantmill.evaluate import against_stock
from quantmill.evaluate.tasks.entries import task_entry
from quantmill.fit import anatomy
from quantmill.fit.advice import Offer
from quantmill.records import hub_names
from quantmill.records.accuracy import ChatResult, Sample
from quantmill.records.catalog import Catalog, Entry, Flag, ModelEntry
from quantmill.records.checkpoints import Quantization
from quantmill.records.lock import Shape
from quantmill.records.release import Release, Repo
from quantmill.records.results import Hardware, Speed
from quantmill.records.vllm import Serving, VllmEntry
from quantmill.runtimes.llamacpp import sparse
from support import scored_rows
from support.architectures import CONFIGS, DEEPSEEK_671B, LLAMA_8B, QWEN_30B, QWEN_72B
from support.items import result

TABLE = hardware.table()
HOSTILE = "=1+1 </script><img src=x onerror=alert(1)> `id` $(id) 'a' [b](c) | d"
MODELS = {
    "experts": QWEN_30B,
    "small": LLAMA_8B,
    "dense": QWEN_72B,
    "huge": DEEPSEEK_671B,
    "window": CONFIGS["gemma4_text/shared"],
    "hybrid": CONFIGS["qwen3_next"],
}
# Each GGUF has a method, the stock type whose size it has, and a KLD.
GGUFS = {
    "reference": ("reference", "BF16", 0.0),
    "Q8_0": ("stock", "Q8_0", 0.002),
    "Q4_1": ("stock", "Q4_1", 0.05),
    "Q4_K_M": ("stock", "Q4_K_M", 0.03),
    "Q2_K": ("stock", "Q2_K", 0.3),
    "tuned-3.9bpw": ("tuned", "Q3_K_M", 0.045),
}
CHECKPOINTS = {
    "fp8": ("fp8", 8, None, "compressed-tensors", 0.004),
    "gptq-4bit": ("gptq", 4.125, 128, "compressed-tensors", 0.06),
    "sinq-4bit": ("sinq", 4.5, 64, "sinq", 0.07),
    "tuned-mlx-4.5bpw": ("tuned", 4.5, None, "mlx", 0.035),
}
# A file's KLD on each text is its own times this. The tuned file's is also times the second, so it loses on one text.
TEXTS = {"chat": (0.5, 0.5), "code": (1, 0.5), "languages": (2, 4), "prose": (1, 1)}
PHONE = {"width": 360, "height": 740}
_PUBLISH = models.Publish(owner="lab")


@dataclass
class Showcase:
    catalog: Catalog
    offers: dict[str, Offer]
    release: Release

    def page(self, *, published=False):
        return site.render(self.catalog, self.offers, models.CatalogSettings(), [], self.release if published else None)


def table_row(page, name):
    """Find a variant's row in the main table of a page that is open in Playwright."""
    return page.locator("#variants tbody tr").filter(has=page.get_by_role("button", name=name, exact=True))


def _row(engine, model, name, method, kld, size_bytes, parameters, **more):
    noise = np.random.default_rng(list(name.encode())).normal(1, 0.1, (len(TEXTS), 12))
    klds = [kld * usual * (tuned if name == "tuned-3.9bpw" else 1) for usual, tuned in TEXTS.values()]
    scores = [scored_rows.divergence(own * spread / spread.mean()) for own, spread in zip(klds, noise, strict=True)]
    entry = Entry(
        **{"model": model, "name": name, "method": method, "type": None, "calibration": "mine", "status": "ok"},
        **{"error": None, "flags": [], "speed": [], "path": f"results/{HOSTILE}-{name}", "bytes": size_bytes} | more,
        **{"bpw": 8 * size_bytes / parameters, "sha256": "ab" * 32, "engine": engine},
        divergence=dict(zip(TEXTS, scores, strict=True)),
        tasks={"quiz": task_entry(result([1, 1, 1, 0]), result([1] * 4), [], "")},
        chat=ChatResult(has_template=True, samples=[Sample(prompt="Why?", answer=HOSTILE, stopped=True)]),
    )
    return entry.model_copy(update={"published": hub_names.place(entry, _PUBLISH)})


def _served(timed):
    engine = timed.engine.model_copy(
        update={"runtime": "vllm", "origin": "pip", "version": "0.32.0", "backend": "CUDA"}
    )
    times = {"first_token_seconds": 0.2, "latency_seconds": 2.0, "slowest_seconds": 2.5, "throughput_stdev_tps": 1.0}
    runs = [
        Serving(**dict(timed) | times | {"decode_tps": rate}, concurrency=count, throughput_tps=0.9 * count * rate)
        for count, rate in ((1, 90.0), (8, 70.0))
    ]
    return {"vllm": VllmEntry(status="loaded", engine=engine), "serving": runs}


def _rows(engine, model, outline):
    """Return a model's rows, of which the last has failed, and the types of each file's tensors."""
    card = Hardware(cpu="Some CPU", threads=1, gpus=["NVIDIA GeForce RTX 4090"], offload=None)
    rates = {"prefill_tps": 2222.0, "prefill_stdev_tps": 9.0, "decode_tps": 123.4, "decode_stdev_tps": 1.0}
    timed = Speed(depth=4096, prompt=512, generate=128, repetitions=5, hardware=card, engine=engine.info, **rates)
    recipes, rows, types = (
        sparse.recipes(engine, outline, [kind for _, kind, _ in GGUFS.values()], imatrix=True),
        [],
        {},
    )
    for name, (method, kind, kld) in GGUFS.items():
        types[name], size_bytes = recipes[kind], anatomy.gguf_sizes(outline, recipes[kind]).file_bytes
        more = {"speed": [timed]} if name == "Q4_K_M" else {}
        more |= {"flags": [Flag(code="fallback", message="3 matrices fell back")]} if name == "Q2_K" else {}
        rows.append(_row(engine.info, model, name, method, kld, size_bytes, outline.parameters, **more))
    for name, (method, bits, group_size, layout, kld) in CHECKPOINTS.items():
        made = Quantization(layout=layout, group_size=group_size, symmetric=True, activations=False)
        types[name], size_bytes = {}, anatomy.checkpoint_sizes(outline, bits).file_bytes
        more = {"format": "mlx" if layout == "mlx" else "safetensors", "quantization": made}
        more |= _served(timed) if name == "fp8" else {}
        rows.append(_row(engine.info, model, name, method, kld, size_bytes, outline.parameters, **more))
    rows = against_stock.compared(rows)
    unmade = {"path": None, "bytes": None, "bpw": None, "divergence": {}, "tasks": {}, "published": None}
    unmade |= {"against_stock": None}
    return [
        *rows,
        rows[0].model_copy(
            update={"name": "broken", "method": "stock", "status": "failed", "error": HOSTILE, **unmade}
        ),
    ], types


def _release(entries):
    repos = {}
    for entry in (entry for entry in entries if entry.published):
        name, stem = entry.published.repository.partition("/")[2], hub_names.stem(entry)
        count = math.ceil(entry.bytes / 48e9)
        shards = [f"{stem}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
        own = ["config.json"] if entry.quantization else [entry.published.path] if entry.published.path else shards
        empty = {"files": {}, "imatrices": [], "licences": [], "front_matter": {}}
        repos.setdefault(name, Repo(name=name, model=entry.model, method=entry.method, **empty)).files[entry.name] = own
    rest = {"inputs": [], "corpora": [], "libraries": {}, "warnings": []}
    return Release(owner=_PUBLISH.owner, catalog="catalog", private=False, repos=[*repos.values()], **rest)


def build(engine, outline_of):
    entries, offers = [], {}
    for model, config in MODELS.items():
        rows, types = _rows(engine, model, outline := outline_of(config))
        offers[model] = fits.offer(outline, rows, types, TABLE)
        entries += rows
    shape = Shape(architecture="", layers=None, hidden_size=None, vocab_size=None, context=None)
    same = {"commit": "c0ffee", "shape": shape, "parameters": None, "parity": None, "corpora": {}}
    listed = [ModelEntry(name=name, source=f"maker/{name}", **same) for name in MODELS]
    return Showcase(
        Catalog(quantmill="0", models=listed, variants=entries, warnings=[HOSTILE]), offers, _release(entries)
    )
