"""What a plan's jobs will take in disk, memory and time, before any of them runs."""

import contextlib
import io
import math
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from quantmill import devices, files, hardware, hub, paths, text
from quantmill.config.expansion import Scheme, Variant
from quantmill.config.variants import SINQ_METHODS
from quantmill.engine import provision
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, architectures, memory
from quantmill.fit.costs import Cost, Workload, cost
from quantmill.fit.setup import Setup
from quantmill.gguf_types import HIGHEST_TYPE
from quantmill.lock import ModelPin
from quantmill.model import folder
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.outline import Outline
from quantmill.records.results import EngineRequest, FileResult
from quantmill.sizing import Sizer

_ROUGH_MARGIN = 2.0  # over the nominal sizes, which leave out the types that recipes raise and those that fall back
_USUAL_TASK_ITEMS, _USUAL_ITEM_TOKENS, _CHAT_TOKENS = 2000, 120, 400
_NO_CHECK_VARIABLE = "QUANTMILL_NO_DISK_CHECK"


class File(NamedTuple):
    model: str
    name: str
    size_bytes: int
    bpw: float
    made: bool
    problem: str | None


class Disk(NamedTuple):
    place: str
    needed_bytes: int
    free_bytes: int


@dataclass
class Forecast:
    machine: str
    files: list[File] = field(default_factory=list)
    steps: dict[str, list[Cost]] = field(default_factory=dict)
    disks: list[Disk] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Model:
    """Without a sizer, or for a model that it cannot size, a type has the bits that its name says."""

    def __init__(self, pin: ModelPin, variants: Sequence[Variant], sizer: Sizer | None) -> None:
        self._pin, self._stock, self.problem = pin, {}, None
        self.outline: Outline | None = None
        try:
            outline = _outline(pin, sizer)
            if outline.guessed:
                raise QuantmillError("quantmill cannot vouch for its architecture")
            if sizer:
                self._stock = sizer.stock(
                    outline, [HIGHEST_TYPE, *filter(None, (variant.recipe for variant in variants))]
                )
            self.outline = outline
        except QuantmillError as error:
            self.problem = str(error)

    @cached_property
    def parameters(self) -> int:
        return self.outline.parameters if self.outline else self.reference_bytes // 2

    @cached_property
    def reference_bytes(self) -> int:
        if self.outline and self._stock:
            return anatomy.gguf_sizes(self.outline).file_bytes
        return sum(self._pin.files[name].bytes for name in self._pin.weight_files)

    def file_bytes(self, variant: Variant | None, table: Sequence[hardware.Device]) -> int:
        if variant is None:
            return self.reference_bytes
        if scheme := variant.scheme:
            asked = scheme.size_bytes or int((scheme.bpw or 0) * self.parameters / 8)
            bits = _scheme_bits(scheme)
            if self.outline and self._stock:
                return asked or anatomy.checkpoint_sizes(self.outline, bits).file_bytes
            return asked or int(self.parameters * (bits + 1) / 8)
        if variant.recipe or variant.target is None:
            return self._recipe_bytes(str(variant.recipe))
        target = variant.target
        wanted = target.size_bytes or int((target.bpw or 32) * self.parameters / 8) + self.header_bytes
        if target.fit and self.outline and (largest := self._stock.get(HIGHEST_TYPE)):
            setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, table))
            room_bytes = memory.room_for_weights(anatomy.anatomy(self.outline), setup, largest)
            elsewhere_bytes = (largest.lookup_bytes - largest.shared_bytes) * (not setup.devices[0].unified)
            wanted = room_bytes + elsewhere_bytes + self.header_bytes if room_bytes > 0 else 0
        return min(wanted, self._recipe_bytes(HIGHEST_TYPE))

    @property
    def header_bytes(self) -> int:
        return self.outline.header_bytes if self.outline else 0

    def _recipe_bytes(self, kind: str) -> int:
        if kind in self._stock:
            return self._stock[kind].file_bytes
        return int(self.parameters * (int(next(iter(re.findall(r"\d+", kind)), 8)) + 0.5) / 8)


def _outline(pin: ModelPin, sizer: Sizer | None) -> Outline:
    if pin.is_gguf:
        if not sizer or (pin.commit and hub.absent(pin, pin.weight_files)):
            raise QuantmillError("its GGUF is not fetched yet")
        return sizer.from_gguf(folder.gguf_of(pin))[0]
    path = folder.locate(pin, ["config.json"]) / "config.json"
    return sizer.from_config(path) if sizer else architectures.outline(folder.text_config(folder.read_json(path)))


def _scheme_bits(scheme: Scheme) -> float:
    """Of a quantized weight, with its share of the scales. A KLD budget is taken to leave most layers at 8 bits."""
    if scheme.method in SINQ_METHODS:
        stored = {3: 3.2, 5: 32 / 6, 6: 6.4}.get(scheme.bits, scheme.bits)
        return stored + 16 * (1 + (scheme.tiling == "2d")) / (scheme.group_size or 64)
    scales = (16 + scheme.bits * (not scheme.symmetric)) / (scheme.group_size or 128)
    return (8 if scheme.kld else scheme.bits) + scales * (scheme.granularity == "group")


def forecast(manifest: Manifest, jobs: Iterable[Spec], cores: int, *, exact: bool = True) -> Forecast:
    """Of these jobs of the plan."""
    with contextlib.redirect_stdout(io.StringIO()):  # the engine's programs talk
        return _forecast(manifest, list(jobs), cores, exact)


def _forecast(manifest: Manifest, jobs: Sequence[Spec], cores: int, exact: bool) -> Forecast:
    request = provision.decide_cuda(EngineRequest.model_validate(manifest.jobs[0].settings))
    sizer, table, gpus = Sizer(request) if exact else None, hardware.table(manifest.devices), devices.visible_gpus()
    found = Forecast(" + ".join([*gpus, f"{cores} cores"]))
    specs, due = {spec.link.fingerprint: spec for spec in manifest.jobs}, {spec.link.fingerprint for spec in jobs}
    variants = {row.file.fingerprint: row.variant for row in manifest.rows}

    @cache
    def model(name: str) -> _Model:
        described = _Model(
            manifest.pins[name], [r.variant for r in manifest.rows if r.variant and r.model == name], sizer
        )
        if described.problem:
            found.warnings.append(f"{name}: sizes are rough guesses, as {described.problem}")
        return described

    for row in manifest.rows if exact else ():
        name = row.name
        if row.file.fingerprint not in due and (made := row.file.find(FileResult)):
            found.files.append(File(row.model, name, made.bytes, made.bpw, True, None))
            continue
        own = model(row.model)
        size_bytes = own.file_bytes(row.variant, table)
        bpw = 8 * (size_bytes - own.header_bytes) / own.parameters
        found.files.append(File(row.model, name, size_bytes, bpw, False, "too small" if bpw < 1.56 else None))

    needs: dict[Path, int] = {}
    native = bool(request.config.git or request.config.source or request.config.path)
    for spec in jobs:
        work, place = Workload(cores=cores, gpu=bool(gpus), native=native), Path(paths.RESULTS)
        if spec.step == "engine":
            work.ready, place = provision.is_ready(request), files.cache_dir()
        elif spec.step == "weights":
            pin, place = manifest.pins[spec.key["model"]], Path(constants.HF_HUB_CACHE)
            work.file_bytes = (
                sum(pin.files[name].bytes for name in hub.absent(pin, pin.weight_files)) if pin.commit else 0
            )
        elif "model" in spec.key:
            own, file = model(spec.key["model"]), spec.parents.get("file", spec.link)
            work.outline, work.parameters = own.outline, own.parameters
            work.file_bytes = own.file_bytes(variants.get(file.fingerprint), table)
            work.in_transformers = spec.step == "timing" or (file.step == "checkpoint" and file != spec.link)
            work.tokens = _tokens(spec, specs[spec.parents["corpus"].fingerprint] if "corpus" in spec.parents else spec)
        found.steps.setdefault(spec.step, []).append(taken := cost(spec.step, work))
        replaced_bytes = _size_bytes(spec.link.artifact) if spec.step in paths.ARTIFACTS else 0
        needs[place] = needs.get(place, 0) + taken.disk_bytes - replaced_bytes
    found.steps = {step: found.steps[step] for step in paths.STEP_KEYS if step in found.steps}
    taken_by_all = [taken for costs in found.steps.values() for taken in costs]
    scratch_bytes = max((taken.scratch_bytes for taken in taken_by_all), default=0)
    found.disks = _disks(needs | {Path(paths.RESULTS): needs.get(Path(paths.RESULTS), 0) + scratch_bytes})
    found.warnings += filter(None, map(_shortage, found.disks))
    peak_bytes = max((taken.memory_bytes for taken in taken_by_all), default=0)
    if peak_bytes > (ram_bytes := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) and not gpus:
        found.warnings.append(
            f"this machine has {text.memory(ram_bytes)} of memory, so some jobs will be very slow or fail"
        )
    return found


def _tokens(spec: Spec, corpus: Spec) -> int:
    """That the job runs the model on. A generated token counts as the several that could be read in its time."""
    settings = corpus.settings
    if spec.step in ("speed", "timing"):
        combinations = math.prod(
            len(values) for key, values in settings.items() if isinstance(values, list) and key != "depths"
        )
        each = settings["repetitions"] * (settings["prompt"] + 6 * settings["generate"])
        return int(combinations * sum(each + 2 * depth for depth in settings["depths"]))
    if spec.step in ("task", "solve"):  # a task's size is known only once it is fetched
        task = settings["task"]
        written = 2 * task.get("max_tokens", 256) * settings["generates"]
        return int(task.get("limit", _USUAL_TASK_ITEMS) * (_USUAL_ITEM_TOKENS + written))
    if "corpus" not in settings:
        return _CHAT_TOKENS * (spec.step == "chat")
    tokens, sources = settings["corpus"].get("samples", 128) * settings["length"], settings["corpus"]["sources"]
    if spec.step == "corpus":
        weights = [(source.get("weight", 1), source.get("builtin") == "generated") for source in sources]
        tokens *= 2 * sum(weight for weight, generated in weights if generated) / sum(weight for weight, _ in weights)
    return int(tokens)


def _size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (files.walk(path) if path.is_dir() else [path]) if file.is_file())


def _disks(needs: dict[Path, int]) -> list[Disk]:
    """Folders on one file system share its space."""
    disks: dict[int, Disk] = {}
    for place, needed_bytes in needs.items():
        if needed_bytes > 0:
            there = next(path for path in (place.absolute(), *place.absolute().parents) if path.exists())
            known = disks.get(number := there.stat().st_dev)
            name = f"{known.place} and {place}" if known else str(place)
            disks[number] = Disk(
                name, needed_bytes + (known.needed_bytes if known else 0), shutil.disk_usage(there).free
            )
    return list(disks.values())


def _shortage(disk: Disk) -> str | None:
    if disk.needed_bytes <= disk.free_bytes:
        return None
    return (
        f"this run needs about {text.size(disk.needed_bytes)} in {disk.place}, and only {text.size(disk.free_bytes)} "
        "is free; free some space, use another disk, or ask for fewer variants (`quantmill plan` has their sizes)"
    )


def check_disk(manifest: Manifest, jobs: Sequence[Spec]) -> None:
    """The engine is asked for true sizes only where the nominal ones come close."""
    if os.environ.get(_NO_CHECK_VARIABLE):
        return
    rough = forecast(manifest, jobs, 1, exact=False)
    if any(disk.needed_bytes * _ROUGH_MARGIN > disk.free_bytes for disk in rough.disks):
        for shortage in filter(None, map(_shortage, forecast(manifest, jobs, 1).disks)):
            raise QuantmillError(f"{shortage}; if that is wrong, set {_NO_CHECK_VARIABLE}=1")
