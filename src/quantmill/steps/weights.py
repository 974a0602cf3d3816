"""Fetch a model, once the engine has shown that it can do all that the config asks with it."""

from quantmill import hub, paths
from quantmill.config import matrix
from quantmill.engine import converter
from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult, WeightsResult
from quantmill.schema import fingerprint
from quantmill.steps.harness import Job, main


def run(job: Job) -> WeightsResult:
    name, manifest = job.spec.key["model"], Manifest.load()
    pin = manifest.pins.get(name)
    if pin is None or fingerprint(pin.model_dump()) != job.spec.settings["pin"]:
        raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")
    model = WeightsResult(pin=pin, trust_remote_code=job.spec.settings["trust_remote_code"])
    matrix.check_types((row.variant for row in manifest.rows if row.variant), job.result("engine", EngineResult).types)
    if pin.is_gguf:
        folder.gguf_of(pin)
    elif pin.commit and hub.absent(pin, pin.weight_files):
        with folder.view(model, name, weights=False) as small_files:
            converter.check_support(job.engine, small_files)
        hub.download(pin, pin.weight_files)
    return model


if __name__ == "__main__":
    main(run)
