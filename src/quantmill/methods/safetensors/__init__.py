"""The methods that write a folder of safetensors files share one quantizer, its jobs and its writers."""
