"""These measurements are taken in vLLM."""
