rule stock:
    """Quantize the reference with an importance matrix, and read the file back."""
    input:
        unpack(plan.inputs("stock")),
    output:
        paths.record("stock"),
        paths.STOCK_GGUF,
    log:
        paths.log("stock"),
    threads: all_cores
    params:
        spec=plan.spec("stock"),
    shell:
        step("stock")
