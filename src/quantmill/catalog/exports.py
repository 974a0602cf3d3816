"""This module writes the catalog as JSON, CSV, Markdown and a site."""

from pathlib import Path

from quantmill import files, paths
from quantmill.catalog import allocations, collect, fits, machines, markdown, site, spreadsheet
from quantmill.records import file_history
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.records.release import Release


def write(manifest: Manifest, *, with_files: bool = True, release: Release | None = None) -> Catalog:
    catalog = machines.merge(collect.collect(manifest, with_files=with_files), manifest.catalog.speeds)
    offers = fits.offers(manifest, catalog)
    catalog = allocations.write(fits.annotate(catalog, manifest, offers), offers)
    uploaded = {(row.model, row.name): copy for row in manifest.rows if (copy := file_history.only_copy(row.file))}
    texts = {
        paths.CATALOG_JSON: catalog.model_dump_json(indent=2) + "\n",
        paths.CATALOG_CSV: spreadsheet.render(catalog),
        paths.CATALOG_TABLE: markdown.render(catalog),
        paths.CATALOG_SITE: site.render(catalog, offers, manifest.catalog, manifest.devices, release, uploaded),
    }
    for path, text in texts.items():
        files.sweep(Path(path))
        files.write_text(Path(path), text)
    return catalog
