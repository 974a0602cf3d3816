"""This module expands the entries of a config into variants, and names them."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict

from quantmill.config.methods import GGUF, SAFETENSORS, MethodSyntax, known_methods
from quantmill.config.models import DEFAULT_TYPES, Config
from quantmill.config.sizes import parse_bytes
from quantmill.config.type_lists import TypeRule
from quantmill.config.variants import MEASURED_MATRICES, MOST_VARIANTS, FitTarget, VariantEntry
from quantmill.errors import QuantmillError, suggestion
from quantmill.schema import Strict

_SAYS_FOLDED = re.compile(r"(^|[-_.])folded", re.IGNORECASE)


class Target(Strict):
    """This is what a tuned variant aims at. Exactly one field is set."""

    match: str | None = None  # This is a type of llama-quantize.
    row: str | None = None  # This is the name of another variant of the model.
    bpw: float | None = None
    size_bytes: int | None = None
    fit: FitTarget | None = None
    kld: float | None = None

    @property
    def label(self) -> str:
        if self.match or self.row:
            return f"the size of {self.match or self.row}"
        if self.fit:
            host = f" with {self.fit.ram:g} GB of RAM" if self.fit.ram else ""
            return f"the room on {self.fit.gpu}{host} at {self.fit.context} tokens"
        if self.kld:
            return f"a KLD of {self.kld:g}"
        return f"{self.bpw:g} bpw" if self.bpw else f"{self.size_bytes} bytes"


class Keep(Strict):
    pattern: str
    type: str | None  # None keeps the type that the reference has.


class Scheme(Strict):
    """This says how a safetensors or MLX variant is quantized. The keys that a method adds become further fields."""

    model_config = ConfigDict(extra="allow")

    method: str
    bits: int = 4
    group_size: int | None = None  # None stands for `auto`.
    granularity: str = "group"
    symmetric: bool = True
    range: str = "mse"
    activations: bool = False
    tiling: str = "1d"
    keep: list[str] = ["lm_head"]
    bpw: float | None = None  # An adaptive variant sets exactly one of these three.
    size_bytes: int | None = None
    kld: float | None = None
    types: str | None = None  # An example is "nvfp4+fp8".
    cache_scales: bool = False
    fold: bool | None = None  # Scales are moved between tensors only if this is true.
    format: str = SAFETENSORS

    @property
    def measures_peaks(self) -> bool:
        """Say whether the variant stores scales for its activations or its cache, which must span their peaks."""
        return self.cache_scales or (self.activations and self.method == "nvfp4")


class Pruning(Strict):
    share: float
    calibration: str  # The experts are ranked on this corpus.


class Variant(Strict):
    name: str
    method: str
    type: str | None  # This is the type that llama-quantize is to make.
    calibration: str | None  # It is None for a method that needs no text.
    entry: int  # Messages name the variant by this index in `variants`.
    target: Target | None = None  # This field and the next apply to tuned variants.
    keep: list[Keep] = []
    fold: bool = False  # Scales are moved between tensors, on request or by the method's definition.
    pad: bool = False
    raise_unreached: bool = True
    max_memory_bytes: int | None = None
    scheme: Scheme | None = None
    source: str | None = None  # This names an existing file or folder.
    source_format: str = GGUF  # Whether a folder is for MLX is known once it is pinned.
    model: str | None = None  # If this is set, the variant is of that model alone.
    effort: str = "normal"
    tokens: int | None = None  # With a high effort, the training sees so many. None leaves that to the method.
    imatrix: str = "own"
    tensor_types: str | None = None  # This names a list of rules, or a GGUF.
    # These two are filled in from those files when the config is pinned.
    imatrix_sha256: str | None = None
    type_rules: list[TypeRule] = []
    pruning: Pruning | None = None
    prune_if_better: list[float] = []
    # If the entry is in a model's own `variants`, this is the index of that model.
    owner: int | None = None

    @property
    def key(self) -> str:
        """Return the place of the variant's entry in the config, as messages give it."""
        return _key(self.owner, self.entry)

    @property
    def imatrix_file(self) -> str | None:
        """Return the path of the importance matrix, if the user brings one."""
        return None if self.imatrix in MEASURED_MATRICES else self.imatrix

    @property
    def corpora(self) -> list[str]:
        """Return the names of the texts that the variant is made with."""
        return [name for name in (self.calibration, self.pruning and self.pruning.calibration) if isinstance(name, str)]

    @property
    def recipe(self) -> str | None:
        """Return the llama-quantize type that the variant is, or whose size it matches."""
        return self.target.match if self.target else self.type

    @property
    def maker(self) -> MethodSyntax:
        """Return the registered method that makes this variant."""
        return known_methods()[self.method][self.scheme.format if self.scheme else self.source_format]


def variants(config: Config) -> list[Variant]:
    """Expand the top-level `variants`, and then those of each model that has its own."""
    found = _of_list(config.variants, None, config)
    for owner, model in enumerate(config.models):
        for variant in _of_list(model.variants or [], owner, config):
            if variant.model not in (None, model.catalog_name):
                raise QuantmillError(f"{variant.key}.model: the entry belongs to {model.catalog_name}; remove the key")
            found.append(variant.model_copy(update={"model": model.catalog_name}))
    return _with_rows(found, config)


def _with_rows(every: list[Variant], config: Config) -> list[Variant]:
    """Point each `match` that names a row at that row. If only some models have the row, the variant is theirs."""
    has_own = {model.catalog_name for model in config.models if model.variants is not None}
    named = defaultdict[str, list[Variant]](list)
    for variant in every:
        named[variant.name.casefold()].append(variant)

    def share_a_model(variant: Variant, other: Variant) -> bool:
        if variant.model is None:
            return other.owner is None
        return other.model == variant.model or (other.model is None and variant.model not in has_own)

    def resolved(variant: Variant, chain: tuple[str, ...]) -> list[Variant]:
        if not (variant.target and (word := variant.target.row or variant.target.match)):
            return [variant]
        if variant.name in chain:
            raise QuantmillError(f"{variant.key}.match: {variant.name} has to match itself in the end; give it a size")
        # A stock file that is named after its type has that type's size, so nothing need wait for it.
        others = [other for other in named[word.casefold()] if other.recipe != word and share_a_model(variant, other)]
        rows = [row for other in others for row in resolved(other, (*chain, variant.name))]
        rows = [row for row in rows if share_a_model(variant, row)]
        if not rows and variant.target.row:
            names = [other.name for other in every if other is not variant and other.name != word]
            choices = list(dict.fromkeys([*names, *DEFAULT_TYPES]))
            raise QuantmillError(
                f'{variant.key}.match: "{word}" is not a GGUF type, nor another variant of the model; '
                + suggestion(word, choices)
            )
        updates = [{"target": Target(row=row.name), "model": variant.model or row.model} for row in rows]
        return [variant.model_copy(update=update) for update in updates] or [variant]

    return [found for variant in every for found in resolved(variant, ())]


def variants_of(config: Config) -> dict[str, list[Variant]]:
    """Return each model's variants. Its own list replaces the top-level entries, except those that name the model."""
    every = variants(config)
    return {
        name: [variant for variant in every if variant.model == name or not (variant.model or has_own)]
        for name, has_own in ((model.catalog_name, model.variants is not None) for model in config.models)
    }


def _key(owner: int | None, index: int) -> str:
    return f"models[{owner}]." * (owner is not None) + f"variants[{index}]"


def _of_list(entries: list[VariantEntry], owner: int | None, config: Config) -> list[Variant]:
    expanded = (
        variant
        for index, entry in enumerate(entries)
        for method in entry.methods()
        for variant in _expanded(entry, owner, index, method, config.calibration or "")
    )
    if len(found := list(itertools.islice(expanded, MOST_VARIANTS + 1))) > MOST_VARIANTS:
        raise QuantmillError(
            f"{found[-1].key}: the lists give more than the limit of {MOST_VARIANTS} variants; shorten them"
        )
    return found


def _expanded(
    entry: VariantEntry, owner: int | None, index: int, method: MethodSyntax, usual: str
) -> Iterator[Variant]:
    limit = entry.given(method).get("max_memory")
    shared: dict[str, Any] = {"method": method.name, "entry": index, "owner": owner, "type": None}
    shared["max_memory_bytes"] = limit and parse_bytes(limit)
    corpora = [""] if entry.calibration is False else entry.calibration or [usual]
    for default, word, fields, calibrated in method.expand(entry):
        scheme = fields.get("scheme")
        if calibrated and corpora == [""] and not method.can_be_static(word):
            raise QuantmillError(
                f"{_key(owner, index)}: {default} cannot be made without calibration; name a corpus in its "
                "`calibration`, or choose another variant"
            )
        for calibration in corpora if calibrated else [""]:
            name = entry.name or default + f"-{calibration}" * (calibration not in ("", usual))
            words = {"method": method.name, "type": word, "target": word, "calibration": calibration}
            for key, value in (words | {"bits": str(scheme.bits) if scheme else word}).items():
                name = name.replace(f"{{{key}}}", value)
            if entry.given(method).get("fold") and not _SAYS_FOLDED.search(name):
                name += "-folded"
            plain = Variant(name=unicodedata.normalize("NFC", name), calibration=calibration or None, **shared | fields)
            for share in entry.prune_experts or [0]:
                yield _pruned(plain, share, calibration or corpora[0] or usual) if share else plain


def _pruned(variant: Variant, share: float, corpus: str) -> Variant:
    if variant.source:
        raise QuantmillError(f"{variant.key}.prune_experts: an existing file is taken as it is; remove the key")
    if variant.imatrix_file:
        raise QuantmillError(
            f"{variant.key}.prune_experts: the given imatrix is of the whole model; remove one of them"
        )
    if not corpus:
        raise QuantmillError(f"{variant.key}.prune_experts: experts are ranked on text; name a corpus in `calibration`")
    pruning = Pruning(share=share, calibration=corpus)
    return variant.model_copy(update={"name": f"reap{100 * share:g}-{variant.name}", "pruning": pruning})
