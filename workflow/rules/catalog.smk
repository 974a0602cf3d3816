rule catalog:
    """Compile all records into JSON, CSV, Markdown and the site."""
    input:
        unpack(plan.inputs("catalog")),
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


rule release:
    """Lay out the folders to publish: the files with their cards, and the catalog with its records."""
    input:
        unpack(plan.inputs("release")),
    output:
        paths.record("release"),
        directory(paths.RELEASE),
    log:
        paths.log("release"),
    localrule: True
    params:
        spec=plan.spec("release"),
    shell:
        step("release")
