use rule light_job as catalog with:
    """Compile all records into JSON, CSV, Markdown and the site."""
    input:
        named_inputs("catalog", ["results"]),
    output:
        record=paths.RECORD,
        catalog=paths.CATALOG_FILES,
    pathvars:
        job=plan.job("catalog"),


# The folder is no output, because Snakemake would delete it with any files that people have put there.
use rule light_job as release with:
    """Lay out the folders to publish: the files with their cards, and the catalog with its records."""
    input:
        named_inputs("release", ["engine", "catalog"]),
    pathvars:
        job=plan.job("release"),


use rule light_job as publish with:
    """Upload the cards and the catalog to the Hub."""
    input:
        named_inputs("publish", ["release"]),
    pathvars:
        job=plan.job("publish"),
