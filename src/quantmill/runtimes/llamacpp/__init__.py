"""llama.cpp: getting it, running its tools, and calling its library."""
