"""This job puts a drawn image, with a question and its answer, at the start of some of a model's calibration windows.

The image's embeddings are those that llama.cpp feeds the model. A window has the token id -1 - N for the Nth of them.
"""

import math

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from quantmill import files, paths
from quantmill.corpus import windows
from quantmill.errors import QuantmillError
from quantmill.evaluate.vision import jobs, pictures
from quantmill.evaluate.vision.measurement import add_check, add_projectors
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.records.jobs import Link
from quantmill.records.results import CorpusResult
from quantmill.runtimes.llamacpp.projector import open_viewer
from quantmill.schema import fingerprint

_FIRST_PICTURE = 1000  # Divergence is measured on pictures with lower numbers.
_RUN = 4  # This many windows in a row get images, so that some of them are held out of the Hessians.


def with_images(model: PlannedModel, name: str) -> Link:
    """Return the job that gives a corpus for a layer walk, which has images if the model asks for them."""
    whole, text = model.whole, model.corpora[name]
    if not (count := whole.config.calibration_images):
        return text
    if not (projectors := add_projectors(whole)):
        raise QuantmillError(
            f"calibration_images: {whole.name} gets no projector to encode them with; set its `projectors` if it "
            "reads images, or remove the key"
        )
    if count > (samples := whole.texts[name].samples):
        raise QuantmillError(f"calibration_images: the corpus {name} has only {samples} windows; give at most that")
    parents = {"corpus": text, "check": add_check(whole, projectors), "projector_0": projectors["projector_0"]}
    return whole.add(KIND.name, [name], {"images": count}, weights=whole.weights, **parents, **whole.runnable())


def embeddings_for(job: Job) -> NDArray[np.float32] | None:
    """Return the rows that the negative ids of a job's corpus stand for, if it has any. They stay on the disk."""
    corpus = job.spec.parents["corpus"]
    return np.load(corpus.artifacts[1], mmap_mode="r") if corpus.kind is KIND else None


def _places(count: int, samples: int) -> list[int]:
    """Choose windows from all over the corpus, as that is ordered by source."""
    runs = np.random.default_rng(0).permutation(math.ceil(samples / _RUN)).tolist()
    return [at for run in runs for at in range(samples)[_RUN * run : _RUN * (run + 1)]][:count]


def _add_images(job: Job) -> CorpusResult:
    """Each window keeps its length, so the end of its text gives way. An image that is too long loses its start."""
    corpus, text = job.result("corpus", CorpusResult), windows.load(job.file("corpus"))
    drawn = [pictures.draw(_FIRST_PICTURE + number) for number in range(job.spec.settings["images"])]
    with source_tokenizer(job) as tokenizer:
        asked = pictures.question(tokenizer)
        answers = [pictures.caption_tokens(tokenizer, picture, asked.text) for picture in drawn]
    (text_path, table_path), skip = job.spec.link.artifacts, int(corpus.bos is not None)
    with open_viewer(job.engine, job.file("reference"), asked.text, add_special=asked.add_special) as viewer:
        viewer.use(job.file("projector_0"))
        prompt = np.array(viewer.prompt_tokens(drawn[0].pixels))  # All pictures have one size.
        rows = int((prompt < 0).sum())
        # The table is not mapped, as a full disk would then end the job with a signal.
        with files.staged(table_path) as path, path.open("wb") as table:
            for number, at in enumerate(tqdm(_places(len(drawn), len(text)), "Encoding", unit="image")):
                encoded = np.frombuffer(viewer.encode(drawn[number].pixels), np.float32).reshape(rows, -1)
                if number == 0:
                    header = np.lib.format.header_data_from_array_1_0(encoded)
                    np.lib.format.write_array_header_1_0(
                        table, header | {"shape": (len(drawn) * rows, encoded.shape[1])}
                    )
                table.write(encoded.data)
                first, *rest = np.where(prompt < 0, prompt - number * rows, prompt).tolist() + answers[number]
                tokens = [first, *rest[1 - corpus.length :], *text[at].tokens[skip:]][: corpus.length]
                text[at] = text[at].model_copy(update={"tokens": tokens})
    with job.output() as path:
        windows.save(text, path)
    digest = fingerprint([files.sha256(text_path), files.sha256(table_path)])
    return corpus.model_copy(update={"sha256": digest, "warnings": []})


KIND = JobKind(
    "image_corpus",
    ("model", "corpus"),
    _add_images,
    CorpusResult,
    jobs.encoding_cost,
    outputs=(paths.IMAGE_CORPUS, paths.IMAGE_EMBEDDINGS),
    gpu=GpuUse.WHOLE_MODEL,
    reads_weights=False,
)
REGISTERED = (KIND,)
