"""Each module makes one kind of variant."""
