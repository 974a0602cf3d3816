"""Source models: their files, their tokenizer, and their forward pass in transformers."""
