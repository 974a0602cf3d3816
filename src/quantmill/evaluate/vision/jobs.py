"""These jobs convert a model's projectors, check them, and score its files on prompts with images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.evaluate import contents, scorer
from quantmill.evaluate.vision import pictures
from quantmill.fit import projector
from quantmill.jobs.costs import CORE_FLOPS, LIBRARY_BYTES, TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.model import folder
from quantmill.records.results import WeightsResult
from quantmill.records.vision import ImageCheck, ImageDivergence, ImageDivergences, ImagePrompts, ProjectorResult
from quantmill.runtimes.llamacpp import converter, gguf_files
from quantmill.runtimes.llamacpp.projector import Viewer, open_viewer, require_library
from quantmill.runtimes.llamacpp.runtime import LlamaRuntime
from quantmill.runtimes.runtime import Logits, Positions

_OFF = "To go on without images, set `projectors: []` on the model"
_SKETCH = "reference.bin"
_USUAL_PARAMETERS, _USUAL_PATCHES, _USUAL_TOKENS = (
    5 * 10**8,
    5000,
    400,
)  # Costs assume these of an encoder and an image.


def _convert(job: Job) -> ProjectorResult:
    """Convert the part of a multimodal model that turns an image into embeddings."""
    model, kind = job.result("weights", WeightsResult), job.spec.key["projector"]
    require_library(job.engine)
    with job.output() as path, converter.readable(model, job.spec.key["model"], job.spec.link.artifact, []) as source:
        try:
            converter.convert_projector(job.engine, source, path, kind)
        except QuantmillError as error:
            raise QuantmillError(f"{error}. {_OFF}") from error
        digest = contents.read(path, gguf_files.tensors(job.engine, path)).sha256
        encoder = projector.encoder(folder.read_json(source / "config.json"))
        working_bytes = encoder.working_bytes if encoder else 0
        return ProjectorResult(type=kind, bytes=path.stat().st_size, sha256=digest, working_bytes=working_bytes)


def _projectors(job: Job) -> dict[str, Path]:
    """Return the job's projectors by type, in the order of the config."""
    roles = sorted(role for role in job.spec.parents if role.startswith("projector_"))
    return {job.spec.parents[role].key["projector"]: job.file(role) for role in roles}


def _check(job: Job) -> ImageCheck:
    """Prove the first projector against transformers."""
    from quantmill.evaluate.vision import image_parity

    name, model = job.spec.key["model"], job.result("weights", WeightsResult)
    found = image_parity.check(job.engine, job.file("reference"), [*_projectors(job).values()], model, name)
    if found.mismatch and not job.spec.settings["allow_mismatch"]:
        raise QuantmillError(
            f"llama.cpp does not see an image as {name} does: {found.mismatch}; try a newer engine, or keep the "
            f"projectors regardless with `allow_mismatch: true`. {_OFF}"
        )
    return found


class _Captions(LlamaRuntime):
    """This scores each caption after its own image, so that `scoring` can take it for a window of text."""

    def __init__(self, viewer: Viewer, prompts: ImagePrompts, encoded: Path) -> None:
        self.vocab_size, self._viewer, self._encoded = viewer.runtime.vocab_size, viewer, encoded
        self._numbers = iter(range(len(prompts.captions)))  # One runtime is given the windows in their order.

    def logits_at(self, texts: Sequence[tuple[Sequence[int], Positions]]) -> Iterator[Logits]:
        """A caption is scored at every position that has a next token."""
        for tokens, _ in texts:
            number = next(self._numbers)
            embeddings = (self._encoded / str(number)).read_bytes()
            yield from self._viewer.logits_after(pictures.draw(number).pixels, embeddings, tokens[:-1])


def _score_reference(job: Job) -> ImagePrompts:
    """Encode the images with each projector, and sketch the reference's distributions with the first."""
    drawn, kinds = [*map(pictures.draw, range(job.spec.settings["images"]))], _projectors(job)
    with source_tokenizer(job) as tokenizer:
        asked = pictures.question(tokenizer)
        captions = [pictures.caption_tokens(tokenizer, picture, asked.text) for picture in drawn]
    captions = [caption[: min(map(len, captions))] for caption in captions]
    prompts = ImagePrompts(prompt=asked.text, add_special=asked.add_special, captions=captions)
    opened = open_viewer(job.engine, job.file("reference"), asked.text, add_special=asked.add_special)
    with job.output() as top, opened as viewer:
        for kind, path in reversed(kinds.items()):
            viewer.use(path)
            (top / kind).mkdir(parents=True)
            for number, picture in enumerate(tqdm(drawn, f"Encoding with {kind}", unit="image")):
                (top / kind / str(number)).write_bytes(viewer.encode(picture.pixels))
        runtime = _Captions(viewer, prompts, top / next(iter(kinds)))
        scorer.score_reference([runtime], scorer.whole(captions), top / _SKETCH, job.threads)
    return prompts


def _compare(job: Job) -> ImageDivergences:
    """Compare a file, with each projector, to the reference with the first."""
    prompts, top, kinds, runs = job.result("scores", ImagePrompts), job.file("scores"), _projectors(job), []
    with open_viewer(job.engine, job.file("file"), prompts.prompt, add_special=prompts.add_special) as viewer:
        viewer.use(next(iter(kinds.values())))  # It only cuts the images into tiles, as they are encoded already.
        for kind in kinds:
            runtime = _Captions(viewer, prompts, top / kind)
            figures = scorer.score_variant([runtime], scorer.whole(prompts.captions), top / _SKETCH, job.threads)
            shown = {name: figure for name, figure in figures.items() if name in ImageDivergence.model_fields}
            runs.append(ImageDivergence(projector=kind, **shown))
    return ImageDivergences(runs=runs)


def _encoder_parameters(work: Workload) -> int:
    return min(_USUAL_PARAMETERS, work.counts.parameters)


def _encoding_seconds(work: Workload) -> float:
    return 2 * _encoder_parameters(work) * _USUAL_PATCHES / CORE_FLOPS / work.cores


def _conversion_cost(work: Workload) -> Cost:
    size_bytes = _encoder_parameters(work) * {"F32": 4, "Q8_0": 1}.get(work.spec.key["projector"], 2)
    return Cost(size_bytes, TORCH_BYTES + 2 * size_bytes, 20)


def _check_cost(work: Workload) -> Cost:
    counts, eyes_bytes = work.counts, 4 * _encoder_parameters(work)
    seconds = 10 + 3 * (_encoding_seconds(work) + work.copying_seconds + _USUAL_TOKENS * work.token_seconds)
    return Cost(0, TORCH_BYTES + eyes_bytes + 5 * (counts.outer + counts.block) + work.logit_bytes, seconds)


def encoding_cost(work: Workload) -> Cost:
    count = work.spec.settings["images"] * sum(role.startswith("projector_") for role in work.spec.parents)
    memory_bytes = LIBRARY_BYTES + work.loaded_bytes + 4 * _encoder_parameters(work)
    if "scores" in work.spec.parents:
        return Cost(0, memory_bytes, work.running_seconds(count * _USUAL_TOKENS))
    seconds = count * _encoding_seconds(work) + work.running_seconds(work.spec.settings["images"] * _USUAL_TOKENS)
    return Cost(4 * count * _USUAL_TOKENS * work.counts.hidden, memory_bytes, seconds)


KINDS = (
    JobKind(
        "projector",
        ("model", "projector"),
        _convert,
        ProjectorResult,
        _conversion_cost,
        outputs=(paths.PROJECTOR,),
        most_cores=1,
    ),
    JobKind("image_check", ("model",), _check, ImageCheck, _check_cost, gpu=GpuUse.ONE, restorable=True),
    JobKind(
        "image_scores",
        ("model",),
        _score_reference,
        ImagePrompts,
        encoding_cost,
        outputs=(paths.IMAGE_SCORES,),
        gpu=GpuUse.WHOLE_MODEL,
        reads_weights=False,
        intermediate=True,
    ),
    JobKind(
        "images",
        ("model", "variant"),
        _compare,
        ImageDivergences,
        encoding_cost,
        gpu=GpuUse.WHOLE_MODEL,
        reads_header=lambda _: HeaderUse.TOKENIZER,
    ),
)
