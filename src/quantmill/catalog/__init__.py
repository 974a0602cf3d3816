"""From records to the catalog and its tables."""
