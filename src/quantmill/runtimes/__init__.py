"""A runtime turns tokens into logits. There is one package here for each program that can load a variant."""
