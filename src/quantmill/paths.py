"""Every path template, once. All are relative to the directory of the run."""

from pathlib import Path

RESULTS = "results"
LOCKS = RESULTS + "/.locks"

# The fields that tell one job of a step from another: its Snakemake wildcards.
STEP_KEYS = {
    "engine": ("build",),
    "build": ("place",),
    "weights": ("model",),
    "download": ("model", "variant"),
    "documents": ("corpus",),
    "convert": ("model",),
    "unpack": ("model",),
    "outline": ("model",),
    "parity": ("model",),
    "corpus": ("model", "corpus"),
    "overlap": ("model", "corpus"),
    "imatrix": ("model", "corpus"),
    "stock": ("model", "variant"),
    "existing": ("model", "variant"),
    "calibrate": ("model", "corpus"),
    "budget": ("model", "variant"),
    "allocate": ("model", "variant"),
    "tuned": ("model", "variant"),
    "sensitivity": ("model", "corpus"),
    "checkpoint": ("model", "variant"),
    "reload": ("model", "variant"),
    "fold": ("model", "corpus"),
    "reference_scores": ("model", "corpus"),
    "divergence": ("model", "variant", "corpus"),
    "speed": ("model", "variant"),
    "timing": ("model", "variant"),
    "task_data": ("task",),
    "task": ("model", "variant", "task"),
    "solve": ("model", "variant", "task"),
    "execute": ("model", "variant", "task"),
    "long_context": ("model", "variant", "cache"),
    "chat": ("model", "variant"),
    "catalog": (),
    "release": (),
}

REFERENCE_NAME = "reference"

DOCUMENTS = RESULTS + "/documents/{corpus}.jsonl"
CORPUS = RESULTS + "/models/{model}/corpora/{corpus}.jsonl"
IMATRIX = RESULTS + "/models/{model}/imatrix/{corpus}.gguf"
REFERENCE_SCORES = RESULTS + "/models/{model}/scores/{corpus}.bin"
REFERENCE_GGUF = RESULTS + "/models/{model}/{model}-" + REFERENCE_NAME + ".gguf"
STOCK_GGUF = RESULTS + "/models/{model}/stock/{model}-{variant}.gguf"
EXISTING_GGUF = RESULTS + "/models/{model}/existing/{model}-{variant}.gguf"
STATISTICS = RESULTS + "/models/{model}/statistics/{corpus}"
TUNED_GGUF = RESULTS + "/models/{model}/tuned/{model}-{variant}.gguf"
ALLOCATION = RESULTS + "/models/{model}/tuned/{model}-{variant}.allocation.json"
CHECKPOINT = RESULTS + "/models/{model}/safetensors/{model}-{variant}"
UNPACKED = RESULTS + "/models/{model}/unpacked"
FOLDED_GGUF = RESULTS + "/models/{model}/folded/{corpus}.gguf"
TASK_DATA = RESULTS + "/tasks/{task}"
TASK_ITEMS = RESULTS + "/models/{model}/tasks/{variant}/{task}.json"
SOLUTIONS = RESULTS + "/models/{model}/code/{variant}/{task}.solutions.json"
OUTCOMES = RESULTS + "/models/{model}/code/{variant}/{task}.outcomes.json"
ANSWERS = RESULTS + "/models/{model}/answers/{variant}/{task}.{owner}.sqlite"
SHARDS = RESULTS + "/shards"
RELEASE = RESULTS + "/release"

MANIFEST = RESULTS + "/records/plan.json"
CATALOG_JSON = RESULTS + "/catalog/catalog.json"
CATALOG_CSV = RESULTS + "/catalog/catalog.csv"
CATALOG_TABLE = RESULTS + "/catalog/README.md"
CATALOG_SITE = RESULTS + "/catalog/index.html"
CATALOG_CHARTS = RESULTS + "/catalog/plotly.min.js"
CATALOG_FILES = (CATALOG_JSON, CATALOG_CSV, CATALOG_TABLE, CATALOG_SITE, CATALOG_CHARTS)

DEFAULT_CONFIG = "config/config.yaml"

# The one file or folder that a step makes besides its record.
ARTIFACTS = {
    "documents": DOCUMENTS,
    "convert": REFERENCE_GGUF,
    "unpack": UNPACKED,
    "corpus": CORPUS,
    "imatrix": IMATRIX,
    "stock": STOCK_GGUF,
    "existing": EXISTING_GGUF,
    "calibrate": STATISTICS,
    "allocate": ALLOCATION,
    "tuned": TUNED_GGUF,
    "checkpoint": CHECKPOINT,
    "fold": FOLDED_GGUF,
    "reference_scores": REFERENCE_SCORES,
    "task_data": TASK_DATA,
    "task": TASK_ITEMS,
    "solve": SOLUTIONS,
    "execute": OUTCOMES,
    "release": RELEASE,
}


def _per_job(folder: str, step: str, suffix: str) -> str:
    return "/".join([RESULTS, folder, step, *(f"{{{field}}}" for field in STEP_KEYS[step])]) + suffix


def record(step: str) -> str:
    return _per_job("records", step, ".json")


def failure(step: str) -> str:
    return _per_job("failures", step, ".json")


def log(step: str) -> str:
    return _per_job("logs", step, ".log")


def lock_for(configfile: Path) -> Path:
    return configfile.with_name(f"{configfile.stem}.lock.json")


def bundled(relative: str) -> Path:
    """A file that ships with quantmill: inside the package in a wheel, at the top of a clone."""
    package = Path(__file__).parent
    return (package / "bundle" if (package / "bundle").is_dir() else package.parents[1]) / relative
