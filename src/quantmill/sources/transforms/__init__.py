"""These modules turn the weights of one model into those of another, before anything is quantized."""
