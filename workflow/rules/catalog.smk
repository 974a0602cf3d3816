use rule light_job as catalog with:
    """Compile all records into JSON, CSV, Markdown and the site."""
    input:
        plan.inputs("catalog", ["results"]),
    output:
        record=paths.RECORD,
        json=report(paths.CATALOG_JSON, category="Catalog", labels={"content": "All figures, as JSON"}),
        csv=report(paths.CATALOG_CSV, category="Catalog", labels={"content": "One row for each file"}),
        table=report(paths.CATALOG_TABLE, category="Catalog", labels={"content": "Tables, as Markdown"}),
        site=report(paths.CATALOG_SITE, category="Catalog", labels={"content": "The interactive page"}),
    pathvars:
        job=plan.job("catalog"),


# The folder is no output, because Snakemake would delete it with any files that people have put there.
use rule light_job as release with:
    """Lay out the folders to publish: the files with their cards, and the catalog with its records."""
    input:
        plan.inputs("release", ["engine", "catalog"]),
    pathvars:
        job=plan.job("release"),


use rule light_job as publish with:
    """Upload the cards and the catalog to the Hub."""
    input:
        plan.inputs("publish", ["release"]),
    pathvars:
        job=plan.job("publish"),
