"""The methods that work on a transformers checkpoint: int8, fp8, rtn, gptq, awq, adaptive, sinq and asinq."""
