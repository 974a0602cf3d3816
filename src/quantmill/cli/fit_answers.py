"""This module answers the question that `quantmill fit` was asked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantmill import files, paths, text
from quantmill.config import hardware
from quantmill.errors import QuantmillError, suggestion
from quantmill.fit import advice, alternatives, anatomy, choice, constants, memory, offload, projector
from quantmill.fit.advice import CandidateFile, Companion
from quantmill.fit.servers import MLX_LM, VLLM
from quantmill.fit.setup import Setup
from quantmill.formats import mlx_families
from quantmill.jobs.sizes import Sizer
from quantmill.model import folder
from quantmill.plan import resolver
from quantmill.records.catalog import Catalog
from quantmill.records.fit import Answer, Report
from quantmill.records.lock import ADAPTER_CONFIG
from quantmill.records.outline import Outline
from quantmill.records.results import EngineRequest, Speed
from quantmill.system import hub

_USUAL = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")
_SMALLEST = ("IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
_SMALLER = (*_USUAL, "IQ3_XXS", *_SMALLEST)
_USUAL_FOLDERS = {VLLM: ("BF16", "FP8", "INT4"), MLX_LM: ("8.5bpw", "6.5bpw", "5.5bpw", "4.5bpw", "3.5bpw")}


@dataclass(frozen=True)
class Question:
    model: str
    quants: Sequence[str]
    setup: Setup
    prompt: int
    answer: int
    prefill_devices: tuple[hardware.Device, ...] = ()
    imatrix: bool = True
    text_only: bool = False


def answer(question: Question, table: Sequence[hardware.Device], engine: EngineRequest | None = None) -> Report:
    sizer = Sizer(engine)
    setup, (name, path), notes = question.setup, _locate(question.model), []
    own, eyes, encoder_bytes = [], None, 0
    if _is_gguf(path):
        outline, file_bytes = sizer.from_gguf(path)
        timings = advice.timings(_measurements(path), table)
        own = [CandidateFile(path.stem, str(path), anatomy.gguf_sizes(outline, None, file_bytes), timings)]
    else:
        outline = sizer.from_config(path)
        config = folder.read_json(path)
        if setup.engine == MLX_LM and mlx_families.is_quantized(config) and Path(question.model).expanduser().is_dir():
            own = [CandidateFile(name, str(path.parent), anatomy.mlx_sizes(outline, 0, files.size_bytes(path.parent)))]
        elif setup.engine == MLX_LM:
            mlx_families.family(config)
        encoder = projector.encoder(config)
        if encoder and setup.engine == MLX_LM:
            notes.append("mlx-lm loads only the language model, so the vision encoder is not counted")
        elif encoder and setup.engine == VLLM:
            encoder_bytes = 2 * encoder.parameters
        elif encoder and not question.text_only:
            eyes = projector.companion(f"mmproj-{name}-F16.gguf", 2 * encoder.parameters, encoder.working_bytes)
            notes.append(f"the working memory has {text.memory(*eyes.memory_bytes)} for images; --text-only saves it")
    model = anatomy.anatomy(outline)
    setup = setup.within(model)
    setup.check(model)

    build = _builder(outline, name, question, sizer, eyes, encoder_bytes)
    folders = _USUAL_FOLDERS.get(setup.engine)
    if own and not question.quants and not (folders and _is_gguf(path)):
        asked = own
    else:
        asked = build([kind.upper() for kind in question.quants] or folders or _USUAL)
    refused = {candidate.name: why for candidate in asked if (why := setup.problem(model, candidate.sizes))}
    if len(refused) == len(asked):
        setup.check(model, asked[0].sizes)
    notes += [f"{kind} is left out, as {why}" for kind, why in refused.items()]
    asked = [candidate for candidate in asked if candidate.name not in refused]
    if alternatives.best(model, ranked := _largest_first(asked), setup):
        others = list(filter(None, [alternatives.with_ram(model, ranked, setup)]))
    else:
        others = alternatives.find(model, ranked, setup, table)
        if own or question.quants or folders:
            smaller = _largest_first(build(folders or _SMALLER))
            if found := alternatives.after(model, smaller, "variant", "a smaller variant", setup):
                others.insert(0, found)
        else:
            # The smallest types lose much, so they are offered with a change only where no usual type is.
            smallest = build(_SMALLEST)
            enough = next((each for each in smallest if offload.runs(model, each.sizes, setup)), None)
            asked += smallest[: smallest.index(enough) + 1] if enough else smallest
            kinds = {other.kind for other in others}
            if not enough:
                others += [one for one in alternatives.find(model, smallest, setup, table) if one.kind not in kinds]
    options = choice.options(model, _largest_first(asked), setup)
    best = choice.best(options)
    chosen: list[tuple[str | None, CandidateFile, Setup]]
    chosen = [(None, candidate, offload.settle(model, candidate.sizes, setup)) for candidate in asked]
    chosen += [(other.change, other.candidate, other.setup) for other in others]

    reader = None
    if question.prefill_devices:
        reader = replace(
            setup, devices=question.prefill_devices, context=question.prompt, gpu_layers=None, cpu_experts=0
        )
        reader.check(model)
        if large := [candidate.name for candidate in asked if not memory.fits(model, candidate.sizes, reader)]:
            notes.append(f"{', '.join(large)} may not fit {hardware.describe(reader.devices)}, which does the prefill")
    if setup.ram_gib and not setup.server.offloads:
        notes.append(f"{setup.server.title} keeps nothing of the model in the host's RAM, so --ram changes nothing")
    if question.prompt + question.answer > setup.context:
        notes.append(f"the request's {question.prompt + question.answer} tokens are more than the context")

    answers = []
    for change, candidate, used in chosen:
        first, last = advice.latency(model, candidate, used, question.prompt, question.answer, reader)
        answers.append(
            Answer(
                **dict(advice.assess(model, candidate, used)),
                name=candidate.name,
                file_bytes=candidate.sizes.file_bytes,
                file_source="measured" if candidate in own else "estimated",
                first_token_seconds=first,
                latency_seconds=last,
                suggestion=change,
            )
        )
    return Report(
        model=name,
        architecture="unknown" if outline.guessed else outline.architecture,
        vouched=model.vouched,
        parameters=outline.parameters,
        native_context=model.native_context or None,
        sized_with=sizer.engine.version,
        prompt=question.prompt,
        answer=question.answer,
        prefill_gpus=hardware.describe(reader.devices) if reader else None,
        ram_gib=setup.ram_gib,
        ram_bandwidth_gbs=setup.ram_bandwidth_gbs,
        min_decode_tps=setup.min_tps,
        best=best.name if best else None,
        trades=[option.name for option in choice.trades(options, best)] if best else [],
        variants=answers,
        warnings=advice.warnings(model, question.setup) + notes,
    )


def _largest_first(candidates: Sequence[CandidateFile]) -> list[CandidateFile]:
    return sorted(candidates, key=lambda candidate: -candidate.sizes.file_bytes)


def _builder(
    outline: Outline, name: str, question: Question, sizer: Sizer, eyes: Companion | None, encoder_bytes: int
) -> Callable[[Sequence[str]], list[CandidateFile]]:
    """Return a function that sizes the files of some types. Their commands name files that are yet to be made."""

    def gguf(kinds: Sequence[str]) -> list[CandidateFile]:
        least_bytes = constants.NEAR_LOSSLESS_BPW * outline.parameters / 8
        return [
            CandidateFile(kind, f"{name}-{kind}.gguf", sizes, near_lossless=sizes.file_bytes >= least_bytes).beside(
                eyes
            )
            for kind, sizes in sizer.stock(outline, kinds, imatrix=question.imatrix).items()
        ]

    def safetensors(kinds: Sequence[str]) -> list[CandidateFile]:
        known = anatomy.SAFETENSORS_BITS
        if unknown := next((kind for kind in kinds if kind not in known), None):
            raise QuantmillError(f'"{unknown}" is not a type for vLLM; {suggestion(unknown, known)}')
        source = question.model if not Path(question.model).expanduser().is_file() else name
        sizes = {kind: anatomy.safetensors_sizes(outline, kind, encoder_bytes) for kind in kinds}
        return [CandidateFile(kind, source if known[kind] == 16 else f"{name}-{kind}", sizes[kind]) for kind in kinds]

    def mlx(kinds: Sequence[str]) -> list[CandidateFile]:
        return [
            CandidateFile(f"{bpw:g}bpw", f"{name}-tuned-mlx-{bpw:g}bpw", anatomy.mlx_sizes(outline, bpw))
            for bpw in map(_mlx_bpw, kinds)
        ]

    return {VLLM: safetensors, MLX_LM: mlx}.get(question.setup.engine, gguf)


def _mlx_bpw(kind: str) -> float:
    least, most = mlx_families.LEAST_BPW, mlx_families.MOST_BPW
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:bpw)?", kind.lower())) or not least < float(found[1]) <= most:
        raise QuantmillError(
            f'"{kind}" is not a size for mlx-lm; give bits per weight above {least:g} and up to {most:g}, as in 4.5bpw'
        )
    return float(found[1])


def _locate(model: str) -> tuple[str, Path]:
    """Return the model's name, and the path of its config or its GGUF."""
    path = Path(model).expanduser()
    if (path / ADAPTER_CONFIG).is_file() and not (path / "config.json").is_file():
        return _with_base(model, path.resolve().name)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise QuantmillError(f"{model} has no config.json; name a model's folder, or a GGUF file in it")
        return path.resolve().name, path / "config.json"
    if path.is_file():
        return path.resolve().parent.name if path.name == "config.json" else path.stem, path
    if resolver.is_local(model) or path.suffix.lower() in (".gguf", ".json"):
        raise QuantmillError(f"{model} does not exist; name a Hub id, a folder, a config.json or a GGUF")
    repo, revision = resolver.repo_and_revision(model, None)
    try:
        return repo.rpartition("/")[2], hub.config_file(repo, revision)
    except hub.NoConfigError:
        return _with_base(model, repo.rpartition("/")[2])


def _with_base(adapter: str, name: str) -> tuple[str, Path]:
    """Return an adapter's name with the config of its base, whose shape it has once it is merged."""
    return name, folder.locate(resolver.base_of(adapter), ["config.json"]) / "config.json"


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"


def _measurements(path: Path) -> list[Speed]:
    """Return the file's measured speeds from the catalog of the run that made it, if it is still in its place."""
    run = next((parent.parent for parent in path.resolve().parents if parent.name == paths.RESULTS), None)
    if run is None or not (run / paths.CATALOG_JSON).is_file():
        return []
    entries = Catalog.load(run / paths.CATALOG_JSON).variants
    own = (entry for entry in entries if entry.path and run / entry.path == path.resolve())
    return next((entry.speed for entry in own if entry.bytes == path.stat().st_size), [])
