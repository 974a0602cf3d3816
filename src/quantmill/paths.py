"""This module holds the path templates of the built-in jobs. All are relative to the run's directory."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

RESULTS = "results"
LOCKS = RESULTS + "/.locks"
SCRATCH_NEEDS = RESULTS + "/.scratch.json"
CODE = RESULTS + "/.code"

# A job kind's `job_path` takes the place of `<job>`, which the rules set as a path variable.
RECORDS = RESULTS + "/records"
RECORD = RECORDS + "/<job>.json"
FAILURE = RESULTS + "/failures/<job>.json"
LOG = RESULTS + "/logs/<job>.log"
BENCHMARK = RESULTS + "/benchmarks/<job>.tsv"

REFERENCE_NAME = "reference"
STAND_IN_NAME, ADAPTER_NAME = "@stand-in", "@adapter"

DOCUMENTS = RESULTS + "/documents/{corpus}.jsonl"
CORPUS = RESULTS + "/models/{model}/corpora/{corpus}.jsonl"
IMATRIX = RESULTS + "/models/{model}/imatrix/{corpus}.gguf"
SHARED_IMATRIX = RESULTS + "/models/{model}/imatrix/shared/{corpus}.gguf"
GIVEN_IMATRIX = RESULTS + "/models/{model}/imatrix/given/{corpus}/given.gguf"
REFERENCE_SCORES = RESULTS + "/models/{model}/scores/{corpus}.bin"
REFERENCE_GGUF = RESULTS + "/models/{model}/{model}-" + REFERENCE_NAME + ".gguf"
REFERENCE_FOLDER = RESULTS + "/models/{model}/{model}-" + REFERENCE_NAME
STOCK_GGUF = RESULTS + "/models/{model}/stock/{model}-{variant}.gguf"
EXISTING_GGUF = RESULTS + "/models/{model}/existing/{model}-{variant}.gguf"
EXISTING_CHECKPOINT = RESULTS + "/models/{model}/existing/safetensors/{model}-{variant}"
EXISTING_MLX = RESULTS + "/models/{model}/existing/mlx/{model}-{variant}"
STATISTICS = RESULTS + "/models/{model}/statistics/{corpus}"
TEACHER_STATES = RESULTS + "/models/{model}/teacher/{corpus}"
HIDDEN_STATES = RESULTS + "/models/{model}/shares/{corpus}/{share}.hidden"
GRADIENTS = RESULTS + "/models/{model}/shares/{corpus}/{share}.gradients"
STATISTICS_SHARE = RESULTS + "/models/{model}/shares/{corpus}/{share}.statistics"
LAYERS_SHARE = RESULTS + "/models/{model}/shares/{variant}/{share}.layers"
TUNED_SHARE = RESULTS + "/models/{model}/shares/{variant}/{share}.tensors"
TUNED_GGUF = RESULTS + "/models/{model}/tuned/{model}-{variant}.gguf"
ALLOCATION = RESULTS + "/models/{model}/tuned/{model}-{variant}.allocation.json"
CHOSEN_GGUF = RESULTS + "/models/{model}/chosen/{model}-{variant}.gguf"
CHOSEN_ALLOCATION = RESULTS + "/models/{model}/chosen/{model}-{variant}.allocation.json"
CHECKPOINT = RESULTS + "/models/{model}/safetensors/{model}-{variant}"
MLX = RESULTS + "/models/{model}/mlx/{model}-{variant}"
PROJECTOR = RESULTS + "/models/{model}/projectors/mmproj-{model}-{projector}.gguf"
IMAGE_SCORES = RESULTS + "/models/{model}/images"
IMAGE_CORPUS = RESULTS + "/models/{model}/corpora/images/{corpus}.jsonl"
IMAGE_EMBEDDINGS = RESULTS + "/models/{model}/corpora/images/{corpus}.npy"
PRUNED = RESULTS + "/models/{model}/pruned/{corpus}/weights"
PADDED = RESULTS + "/models/{model}/padded/{corpus}/weights"
PADDED_GGUF = RESULTS + "/models/{model}/padded/{corpus}/reference.gguf"
PRUNED_GGUF = RESULTS + "/models/{model}/pruned/{corpus}/reference.gguf"
MERGED = RESULTS + "/models/{model}/merged"
UNPACKED = RESULTS + "/models/{model}/unpacked"
FOLDED_GGUF = RESULTS + "/models/{model}/folded/{corpus}.gguf"
TASK_DATA = RESULTS + "/tasks/{task}"
TASK_ITEMS = RESULTS + "/models/{model}/tasks/{variant}/{task}.json"
SOLUTIONS = RESULTS + "/models/{model}/code/{variant}/{task}.solutions.json"
OUTCOMES = RESULTS + "/models/{model}/code/{variant}/{task}.outcomes.json"
ANSWERS = RESULTS + "/models/{model}/answers/{variant}/{task}.{owner}.sqlite"
REVISION = RESULTS + "/models/{model}/revision.gguf"
CUSTODY = RESULTS + "/models/{model}/custody/{variant}"
DOWNLOADED = RESULTS + "/models/{model}/downloaded.json"
SHARDS = RESULTS + "/shards"
RELEASE = RESULTS + "/release"

GENERATED = RESULTS + "/generated"
CLAIM = RESULTS + "/published/{repository}.json"
EARLIER_RECORD = RESULTS + "/.earlier/{fingerprint}.json"
MANIFEST = RECORDS + "/plan.json"
CATALOG_JSON = RESULTS + "/catalog/catalog.json"
CATALOG_CSV = RESULTS + "/catalog/catalog.csv"
CATALOG_TABLE = RESULTS + "/catalog/README.md"
CATALOG_SITE = RESULTS + "/catalog/index.html"
TYPE_LISTS = RESULTS + "/catalog/types"
CATALOG_FILES = (CATALOG_JSON, CATALOG_CSV, CATALOG_TABLE, CATALOG_SITE)

DEFAULT_CONFIG = "config/config.yaml"


def lock_for(configfile: Path) -> Path:
    return configfile.with_name(f"{configfile.stem}.lock.json")


def bundled(relative: str) -> Path:
    """Find a file that ships with quantmill, which is inside the package in a wheel and at the top of a clone."""
    return (PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parents[1]) / relative
