"""Fetch a model, once the engine has shown that it can do all that the config asks with it."""

from quantmill import paths
from quantmill.config import matrix
from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job, main
from quantmill.model import folder, weight_files
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult, WeightsResult
from quantmill.runtimes.llamacpp import abilities, converter
from quantmill.schema import fingerprint
from quantmill.system import hub


def run(job: Job) -> WeightsResult:
    name, manifest = job.spec.key["model"], Manifest.load()
    pin = manifest.pins.get(name)
    if pin is None or fingerprint(pin.model_dump()) != job.spec.settings["pin"]:
        raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")
    model = WeightsResult(pin=pin, trust_remote_code=job.spec.settings["trust_remote_code"])
    matrix.check_types((row.variant for row in manifest.rows if row.variant), job.result("engine", EngineResult).types)
    for tool, words in abilities.needed_by(spec.step for spec in manifest.jobs):
        job.engine.require(tool, words)
    if pin.commit and not pin.is_gguf and hub.absent(pin, pin.weight_files):
        with folder.view(model, name, weights=False) as small_files:
            converter.check_support(job.engine, small_files)
    if pin.commit:
        place = hub.download(pin, pin.weight_files)
        weight_files.check(place / file for file in pin.weight_files)
    return model


if __name__ == "__main__":
    main(run)
