rule catalog:
    """Compile all records into JSON, CSV, Markdown and the site."""
    input:
        plan.results(),
    output:
        paths.record("catalog"),
        paths.CATALOG_FILES,
    log:
        paths.log("catalog"),
    localrule: True
    params:
        spec=plan.spec("catalog"),
    shell:
        step("catalog")
