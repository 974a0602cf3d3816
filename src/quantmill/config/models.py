"""The keys of a config. config/schema.json is generated from these models."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator, create_model, model_validator

from quantmill import registry
from quantmill.config.accuracy import Gates
from quantmill.config.corpora import BUILTIN_CALIBRATION, Corpus
from quantmill.config.engine import EngineSettings
from quantmill.config.evaluation import Evaluate
from quantmill.config.fields import (
    Location,
    Name,
    Text,
    Texts,
    Tokens,
    corpus_or_false,
    listed,
    switched,
)
from quantmill.config.metadata import Metadata
from quantmill.config.methods import GGUF, MLX, SAFETENSORS, MeasurementSyntax, MethodSyntax, known_methods
from quantmill.config.variants import Devices, Ram, Size, VariantEntry
from quantmill.config.vllm import Vllm
from quantmill.errors import suggestion
from quantmill.schema import Strict

DEFAULT_TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M"]
DEFAULT_GPUS = ["RTX 4090"]
LONGEST_HUB_NAME = 96
# A large model's stock file of each type has at most about these bits per weight.
STAND_IN_BITS = {"Q8_0": 8.6, "Q6_K": 6.7, "Q5_K_M": 5.8, "Q4_K_M": 5.0, "Q3_K_M": 4.0, "Q2_K": 3.1}


def _as_model(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _check_repo_part(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", name) or len(name) > LONGEST_HUB_NAME:
        raise ValueError(f'"{name}" is not a name on the Hub; use letters and digits, with single - _ or . between')
    return name


def _check_repositories(names: dict[str, str]) -> dict[str, str]:
    known = [*known_methods(), GGUF, SAFETENSORS, MLX]
    for key, name in names.items():
        if key not in known:
            raise ValueError(f'"{key}" is neither a method nor a format; {suggestion(key, known)}')
        if not re.fullmatch(r"([\w.-]|\{(model|method|variant)\})+", name, re.ASCII):
            raise ValueError(
                f'"{name}" is not a name on the Hub; leave the owner out, and use letters, digits, - _ . and '
                "{model}, {method} or {variant}"
            )
    return names


RepoPart = Annotated[Text, AfterValidator(_check_repo_part)]
StandIn = Literal["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K", False]
ProjectorType = Annotated[Literal["F32", "F16", "BF16", "Q8_0"], BeforeValidator(_upper)]
Positive = Annotated[float, Field(gt=0, le=1e6)]


class Model(Strict):
    source: Location = Field(
        description="A Hub id or URL, `id@revision`, a local folder, or a GGUF: a path or `id/file.gguf`. "
        "A path that exists wins over a Hub id. An adapter brings the base that it names."
    )
    name: Name | None = Field(
        None, description="Its name in the catalog. Default: the last part of `adapter` or `source`."
    )
    revision: Text | None = Field(None, description="A branch, tag or commit on the Hub. Default: `main`.")
    adapter: Location | None = Field(
        None, description="A LoRA adapter to merge into `source`: a Hub id, `id@revision` or a local folder."
    )
    trust_remote_code: bool = Field(False, description="Allow the Python code that comes with the model to run.")
    allow_mismatch: bool = Field(False, description="Go on, with every row flagged, if the conversion check fails.")
    reference: Literal["gguf", "transformers"] = Field(
        "gguf",
        description="What variants are compared with. With `transformers` the model is never converted, so llama.cpp "
        "need not know its architecture, and it can have no GGUF variants.",
    )
    stand_in: Annotated[StandIn, BeforeValidator(_upper)] | None = Field(
        None,
        description="The type of a stock file that [takes the place](large-models.md#a-reference-that-does-not-fit) "
        "of a reference too large to run, or `false`. Default: the largest that fits, if one is needed.",
    )
    hollow: bool | None = Field(
        None,
        description="With a `stand_in`: read experts from the source, and [keep no copy](large-models.md#disk) in the "
        "reference. Default: for an FP8 source.",
    )
    imatrix: Literal["own", "shared"] | None = Field(
        None, description="That of its stock files which name none. Default: `shared` if it has tuned files."
    )
    scatter: int = Field(
        1, ge=1, le=64, description="Share each calibration and rounding among this many jobs, by blocks."
    )
    projectors: Annotated[list[ProjectorType], listed(ProjectorType)] | None = Field(
        None,
        description="For a model that reads images: the types of its `mmproj` files, of which fit tables and commands "
        "take the first; `[]` for none. Default: `[F16, Q8_0]`.",
    )
    calibration_images: int = Field(
        0, ge=0, le=1024, description="For a model with projectors: start this many calibration windows with an image."
    )
    config: dict[str, Any] | None = Field(
        None, description="The keys of its config.json, for `quantmill plan` to use while the lock has no pin of it."
    )
    variants: list[VariantEntry] | None = Field(
        None, description="What to make of this model. Default: the top-level `variants`."
    )
    chat_template: Text | None = Field(
        None, description="A Jinja file to put in its variants as their chat template. Only their headers change."
    )
    metadata: Metadata = Field({}, description="Keys to set in its variants' GGUF headers. `null` removes a key.")

    @model_validator(mode="after")
    def _hollow_is_never_run(self) -> Self:
        if self.hollow and not self.stand_in:
            raise ValueError("a hollow reference cannot be run; give the model a `stand_in`, or remove `hollow`")
        return self

    @property
    def catalog_name(self) -> str:
        if self.name:
            return self.name
        folder = Path(source := self.adapter or self.source).expanduser()
        last = folder.resolve().name if folder.name in ("", "..") else folder.name
        if not folder.is_dir():
            file = Path(source.partition("@")[0])
            last = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$|\.json$", "", file.name)
            last = file.absolute().parent.name if file.name == "config.json" else last
        safe = re.sub(r"[^\w .+-]+", "-", unicodedata.normalize("NFC", last)).encode()[:100].decode(errors="ignore")
        return safe.strip(" .+-") or "model"


class DeviceSettings(Strict):
    name: Text = Field(description="What `gpus` and `--gpu` call it.")
    memory_gib: Positive = Field(description="Its memory.")
    bandwidth_gbs: Positive = Field(description="Its memory's bandwidth, in GB/s.")
    tflops: Positive = Field(description="Its dense FP16 rate, on tensor cores if it has any.")
    backend: Literal["CUDA", "ROCm", "Metal", "CPU"] = Field(
        "CUDA", description="Whose costs its speed is estimated with."
    )
    hbm: bool = Field(False, description="Its memory is HBM, of whose bandwidth decoding uses less.")
    unified: bool = Field(False, description="It shares the machine's memory, as Metal and CPU devices always do.")
    reserve_gib: Annotated[float, Field(ge=0)] | None = Field(
        None, description="The memory that a model cannot use. Default: by its kind."
    )

    @model_validator(mode="after")
    def _some_left(self) -> Self:
        if (self.reserve_gib or 0) >= self.memory_gib:
            raise ValueError("reserve_gib leaves it no memory; lower it")
        return self


class CatalogSettings(Strict):
    gpus: Annotated[list[Devices], listed(Devices)] = Field(
        DEFAULT_GPUS,
        description=f"The machines to give fit tables for; `[]` for none. Default: {', '.join(DEFAULT_GPUS)}.",
    )
    ram: Ram | None = Field(None, description="Their RAM, such as `64GB`, which holds what the GPUs do not.")
    contexts: Annotated[list[Tokens], listed(Tokens)] = Field(
        [], description="The contexts to give them at. Default: 8192, or the model's context if that is shorter."
    )
    speeds: Texts = Field([], description="Copies of other machines' catalog.json, whose speeds are shown too.")


class Publish(Strict):
    owner: RepoPart = Field(description="The user or organization on the Hub that the release is for.")
    catalog: RepoPart = Field("quantmill-catalog", description="The name of the catalog's own repository.")
    shard_size: Size = Field("48GB", description="A larger GGUF is split into shards of about this size.")
    share: Texts = Field([], description="Your own corpora and tasks to release. Of any other, only hashes are.")
    withhold: Texts = Field([], description="Corpora and tasks never to release, even if built in or in `share`.")
    private: bool | None = Field(
        None, description="Whether the repositories are private. Default: if their source is local or private."
    )
    repositories: Annotated[dict[Text, Text], AfterValidator(_check_repositories)] = Field(
        {},
        description="Names for the repositories of a method, or of `gguf`, `safetensors` or `mlx` files. "
        "They may hold `{model}`, `{method}` and `{variant}`.",
    )
    card: Text | None = Field(None, description="A Jinja template for the models' cards. Default: quantmill's own.")
    files: Texts = Field([], description="Files or folders to add to each model's repositories.")
    upload: bool = Field(False, description="Let a run upload each file as soon as it is measured, and then the cards.")
    delete_uploaded: bool = Field(False, description="Delete each file from the disk once the Hub is seen to have it.")

    @model_validator(mode="after")
    def _deletes_only_uploads(self) -> Self:
        if self.delete_uploaded and not self.upload:
            raise ValueError("delete_uploaded needs a run that uploads; add `upload: true`")
        return self


class Config(Strict):
    """This is a quantmill config."""

    models: list[Model] = Field(min_length=1, description="The models to quantize.")
    corpora: dict[Name, Corpus] = Field({}, description="Named text sets for calibration and evaluation.")
    calibration: Annotated[Text | Literal[False], WrapValidator(corpus_or_false)] = Field(
        BUILTIN_CALIBRATION, description="The corpus that variants are calibrated on, or `false` for none."
    )
    text_budget: Literal["cpu", "gpu"] | None = Field(
        None, description="The hardware to size built-in corpora for. Default: that of the first run, which is locked."
    )
    variants: list[VariantEntry] = Field(
        description=f"What to make of every model; lists expand. Default: stock {', '.join(DEFAULT_TYPES)}.",
    )
    evaluate: Evaluate = Field(
        description="What to measure. Default: divergence, speed and the chat check.",
    )
    gates: Gates = Field(default_factory=lambda: Gates.model_validate({}), description="Limits that reject a variant.")
    engine: EngineSettings = Field(
        default_factory=lambda: EngineSettings.model_validate({}),
        description="Where llama.cpp comes from. Default: the pinned conda-forge build.",
    )
    vllm: Annotated[Vllm | None, switched(Vllm)] = Field(
        None, description="Load and measure compressed-tensors variants in vLLM: `true`, or settings."
    )
    catalog: CatalogSettings = Field(
        default_factory=lambda: CatalogSettings.model_validate({}), description="What the catalog shows."
    )
    devices: list[DeviceSettings] = Field([], description="Hardware to add to the table of devices.")
    publish: Publish | None = Field(None, description="Also write release folders, for `quantmill publish`.")
    max_disk: Size | None = Field(
        None, description="The most disk that `results/` and the downloaded weights may take together."
    )
    carried: Text | None = Field(
        None, description="A published catalog's folder of built corpora, used in place of their sources."
    )


@cache
def config_model() -> type[Config]:
    """Return `Config` with the keys that the registered methods and measurements add to it."""

    def extended(base: type[Strict], owners: Iterable[MethodSyntax | MeasurementSyntax]) -> Any:
        keys = {name: key for owner in owners for name, key in owner.new_keys.items()}
        return create_model(base.__name__, __base__=base, **keys)

    def with_default(name: str, default: Callable[[], Any]) -> Any:
        return Field(default_factory=default, description=Config.model_fields[name].description)

    entry = extended(VariantEntry, (method for forms in known_methods().values() for method in forms.values()))
    evaluate = extended(Evaluate, registry.registered(MeasurementSyntax))
    own: Any = (list[entry] | None, Model.model_fields["variants"])  # type: ignore[valid-type]
    model: Any = create_model("Model", __base__=Model, variants=own)
    named: Any = Annotated[model, BeforeValidator(_as_model, json_schema_input_type=str | model)]
    return create_model(
        "Config",
        __base__=Config,
        __doc__=Config.__doc__,
        models=(list[named], Config.model_fields["models"]),
        variants=(list[entry], with_default("variants", lambda: [entry(method="stock", type=DEFAULT_TYPES)])),  # type: ignore[valid-type]
        evaluate=(evaluate, with_default("evaluate", evaluate)),
    )
