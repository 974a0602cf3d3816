"""Writing the catalog's files."""

from pathlib import Path

from quantmill import files, paths
from quantmill.catalog import collect, markdown, spreadsheet
from quantmill.records.jobs import Manifest


def write(manifest: Manifest) -> None:
    catalog = collect.collect(manifest)
    files.write_text(Path(paths.CATALOG_JSON), catalog.model_dump_json(indent=2) + "\n")
    files.write_text(Path(paths.CATALOG_CSV), spreadsheet.render(catalog))
    files.write_text(Path(paths.CATALOG_TABLE), markdown.render(catalog))
