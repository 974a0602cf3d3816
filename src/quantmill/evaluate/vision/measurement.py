"""This module plans a multimodal model's projectors, and shows them and the divergence on images in the catalog."""

from collections.abc import Iterator, Sequence
from typing import Any

from quantmill import text
from quantmill.config.methods import GGUF
from quantmill.errors import QuantmillError
from quantmill.evaluate.vision import jobs
from quantmill.jobs.graph import PlannedFile, PlannedModel
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Link, Row
from quantmill.records.vision import ImageCheck, ImageDivergences, Projector, ProjectorResult

_USUAL_TYPES = ("F16", "Q8_0")
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}


def add_projectors(model: PlannedModel) -> dict[str, Link]:
    """Add the jobs that convert a model's projectors, if it has any, and return them as parents."""
    pin, kinds = model.pin, model.config.projectors
    can_see = "vision" in pin.shape.towers and (pin.provisional or bool(_PROCESSOR_FILES & pin.files.keys()))
    if kinds and not can_see:
        lacking = "preprocessor_config.json" if "vision" in pin.shape.towers else "vision encoder that can be converted"
        raise QuantmillError(f"projectors: {model.name} has no {lacking}; remove the key, or name a source with one")
    if kinds is None:
        makes_ggufs = any(variant.maker.format == GGUF for variant in model.variants)
        kinds = list(_USUAL_TYPES) if can_see and makes_ggufs else []  # type: ignore[arg-type]
    source = {"engine": model.proven["engine"], "weights": model.weights}
    return {f"projector_{at}": model.add("projector", [kind], **source) for at, kind in enumerate(dict.fromkeys(kinds))}


def add_check(model: PlannedModel, projectors: dict[str, Link]) -> Link:
    settings = {"allow_mismatch": model.config.allow_mismatch}
    return model.add("image_check", [], settings, weights=model.weights, **model.proven, **projectors)


class Vision(Measurement):
    name, position = "images", 1

    def add_model_jobs(self, model: PlannedModel) -> dict[str, Any]:
        """Only the reference's row needs these jobs, so the files for text are whole even if they fail."""
        if not (projectors := add_projectors(model)):
            return {}
        return {"projectors": list(projectors.values()), "image_check": [add_check(model, projectors)]}

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        model, settings = file.model, {"images": file.evaluate.images}
        if not (file.evaluate.images and file.backend.format == GGUF and (projectors := add_projectors(model))):
            return {}
        source = {"weights": model.weights, "check": add_check(model, projectors), **model.proven}
        scores = model.add("image_scores", [], settings, **source, **projectors)
        return {self.name: [file.add(self.name, [], settings, scores=scores, **file.inputs, **projectors)]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        checks = {row.model: link.find(ImageCheck) for row in rows for link in getattr(row, "image_check", ())}
        proven: dict[str, list[Projector]] = {}
        for row in (row for row in rows if checks.get(row.model)):
            for link in getattr(row, "projectors", ()):
                if found := link.find(ProjectorResult):
                    proven.setdefault(row.model, []).append(Projector(path=str(link.artifact), **dict(found)))

        def fields(row: Row) -> dict[str, Any]:
            results = (link.find(ImageDivergences) for link in getattr(row, self.name, ()))
            return {
                "projectors": proven.get(row.model, []) if row.file.kind.format == GGUF else [],
                "image_check": None if row.variant else checks.get(row.model),
                self.name: [run for result in results if result for run in result.runs],
            }

        return [*map(fields, rows)]

    def flags(self, entry: Entry) -> Iterator[Flag]:
        if (check := entry.image_check) and check.mismatch:
            yield Flag(code="mismatch", message=f"llama.cpp does not see as the source does: {check.mismatch}")
        if check and check.unchecked:
            message = f"its projectors run, but were not compared with the source, as {check.unchecked}"
            yield Flag(code="unchecked", message=message)

    def columns(self, entry: Entry) -> dict[str, Any]:
        cells: dict[str, Any] = {f"projector.{each.type}.bytes": each.bytes for each in entry.projectors}
        for run in entry.images:
            cells |= {f"images.{run.projector}.{key}": value for key, value in run if key != "projector"}
        return cells

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        if not (projectors := next((entry.projectors for entry in entries if entry.projectors), None)):
            return []
        notes = [f"Projectors: {', '.join(f'{each.type} ({text.size(each.bytes)})' for each in projectors)}."]
        notes += [
            f"After an image, the reference's logits are within {check.logit_error:.1%} of transformers'. Another "
            f"image changes them by {check.image_effect:.1%}."
            for entry in entries
            if (check := entry.image_check) and check.logit_error is not None
        ]
        rows = [
            [entry.name, run.projector, text.with_error(run.kld, run.kld_stderr), f"{run.top1:.1%}"]
            for entry in entries
            for run in entry.images
        ]
        if seen := {entry.name: entry.calibration_images for entry in entries if entry.calibration_images}:
            notes.append(f"The calibration of {', '.join(seen)} had {max(seen.values())} drawn images.")
        if rows:
            tokens = next(run.tokens for entry in entries for run in entry.images)
            notes.append(
                f"KLD is from the reference with the {projectors[0].type} projector, on {tokens:,} tokens that "
                "describe drawn shapes."
            )
        return [text.Table("Images", [["Variant", "Projector", "KLD", "Top-1"], *rows] if rows else [], (0, 1), notes)]

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        return {f"KLD on images with {run.projector}": (run.kld, run.kld_stderr) for run in entry.images}


REGISTERED = (Vision(), *jobs.KINDS)
