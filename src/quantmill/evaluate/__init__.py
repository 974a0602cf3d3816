"""Each module takes one measurement."""
