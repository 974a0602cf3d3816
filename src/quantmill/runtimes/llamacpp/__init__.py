"""This package installs llama.cpp, runs its tools and calls its library."""
