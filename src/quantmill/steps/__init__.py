"""One module per rule. Each reads its spec, calls the library and returns a result; `harness` does the rest."""
