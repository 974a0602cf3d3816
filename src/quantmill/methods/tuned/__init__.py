"""A tuned GGUF has a measured type for each tensor, and rounding that makes up for its errors."""
