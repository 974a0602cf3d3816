"""These jobs write what a run is for: the catalog, the verdict of its gates, and the folders to publish."""

from pathlib import Path

from quantmill import files, paths
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.jobs.tokenizers import hide_torch
from quantmill.records import hub_names
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.release import Release, Sent
from quantmill.records.results import CatalogResult, GatesResult
from quantmill.schema import fingerprint

_SITE_BYTES = 500_000


def write_catalog(job: Job) -> CatalogResult:
    """Compile the records into the catalog."""
    from quantmill.catalog import exports  # Every job imports this module, and only this one needs Jinja.

    manifest = Manifest.load()
    manifest.check(job.spec)
    exports.write(manifest)
    return CatalogResult(rows=len(manifest.rows), naming=_naming(manifest), type_lists=_type_lists())


def _type_lists() -> str:
    found = list(files.walk(top)) if (top := Path(paths.TYPE_LISTS)).is_dir() else []
    return fingerprint([[*map(str, found)], files.digests(found)])


def _holds(manifest: Manifest, spec: Spec) -> bool:
    found = spec.link.load(CatalogResult)
    return found.naming == _naming(manifest) and found.type_lists == _type_lists()


def _naming(manifest: Manifest) -> str:
    return fingerprint(manifest.publish and manifest.publish.model_dump(include={*hub_names.KEYS}))


def require_passing(_job: Job) -> GatesResult:
    """Fail unless each model has a variant that passes the gates. A failure leaves no record, so a rerun fails too."""
    catalog = Catalog.load(Path(paths.CATALOG_JSON))
    smallest = {model.name: model.smallest_passing for model in catalog.models if model.smallest_passing}
    if lacking := [model.name for model in catalog.models if model.name not in smallest]:
        raise QuantmillError(
            f"no variant of {' or '.join(lacking)} passes, and gates.require is set; {paths.CATALOG_TABLE} says why, "
            "so add a larger variant or relax the gates"
        )
    return GatesResult(smallest_passing=smallest)


def write_release(job: Job) -> Release:
    """Lay out the folders that are published."""
    from quantmill.release import folders

    manifest = Manifest.load()
    manifest.check(job.spec)
    if not any(model.trust_remote_code for model in manifest.parsed_config().models):
        hide_torch()
    return folders.write(manifest)


def publish(job: Job) -> Sent:
    """Upload the cards and the catalog, after the files that they describe."""
    from quantmill.release import hub_sync

    return hub_sync.send(Manifest.load(), job.result("release", Release))


def _release_cost(work: Workload) -> Cost:
    """A release links to the files, so only the shards of large GGUFs take space."""
    return Cost(work.file_bytes + _SITE_BYTES, LIBRARY_BYTES, 5 + 2 * work.copying_seconds)


RELEASE = JobKind(
    "release", (), write_release, Release, _release_cost, outputs=(paths.RELEASE,), local=True, editable=True
)
REGISTERED = (
    JobKind(
        "catalog",
        (),
        write_catalog,
        CatalogResult,
        lambda _work: Cost(_SITE_BYTES, PYTHON_BYTES, 1),
        outputs=paths.CATALOG_FILES,
        local=True,
        after_all=True,
        holds=_holds,
    ),
    JobKind("gates", (), require_passing, GatesResult, trivial, local=True, most_cores=1),
    RELEASE,
    JobKind("publish", (), publish, Sent, trivial, local=True, most_cores=1),
)
