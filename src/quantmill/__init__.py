"""quantmill turns open-weight language models into a measured catalog of quantized variants."""
