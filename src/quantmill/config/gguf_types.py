"""This module lists the ggml tensor types that tuned files and KV caches are made of."""

import re
from collections.abc import Collection

# Rows that divide into blocks of 256 get the wide and the codebook types. Narrow types need only blocks of 32.
WIDE_TYPES = ("Q4_K", "Q2_K", "Q3_K", "IQ4_XS", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "Q5_0")
CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
NARROW_TYPES = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
SUPERBLOCK_TYPES = frozenset(WIDE_TYPES + CODEBOOK_TYPES) - set(NARROW_TYPES)
TWO_BIT_TYPE, TWO_BIT_NUMBER = "Q2_0", 42  # It needs blocks of 64. Only recent engines have it.
FLOAT_TYPES = ("F32", "F16", "BF16")
ALL_TYPES = tuple(dict.fromkeys(WIDE_TYPES + CODEBOOK_TYPES + NARROW_TYPES + (TWO_BIT_TYPE,) + FLOAT_TYPES))
HIGHEST_TYPE, HIGHEST_BITS = "Q8_0", 8.5
BLIND_BITS = 4  # A tensor that calibration never reached gets at least this many bits.

# Publishers give these names to one of llama-quantize's types with the embedding and the output at Q8_0.
RECIPES = {"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"}
# llama-quantize refuses the first of these groups without an importance matrix, and never reads one for the second.
NEEDS_IMATRIX = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "IQ3_XXS", "IQ3_XS")
IGNORES_IMATRIX = ("Q8_0", "MXFP4_MOE", *FLOAT_TYPES)
# A tensor needs importance data for these. The embedding and the head need it only for those that have a substitute.
WEIGHTED_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
BLIND_SUBSTITUTES = {"IQ1_S": "IQ1_M", "IQ2_XXS": "IQ2_S", "IQ2_XS": "IQ2_S"}

CACHE_BITS = {"f16": 16.0, "q8_0": 8.5, "q5_1": 6.0, "q5_0": 5.5, "q4_1": 5.0, "q4_0": 4.5, "iq4_nl": 4.5}
CACHE_BITS |= {"bf16": 16.0, "f32": 32.0}

# These are decode times on a CPU, relative to Q4_K's. docs/benchmarks.md has the method.
DECODE_TIMES = {
    "Q2_K": 0.80,
    "Q4_K": 1.00,
    "Q4_0": 1.05,
    "IQ4_NL": 1.05,
    "IQ4_XS": 1.31,
    "Q5_0": 1.55,
    "IQ1_S": 1.39,
    "Q5_K": 1.41,
    "IQ1_M": 1.43,
    "Q3_K": 1.45,
    "Q5_1": 1.62,
    "IQ2_S": 1.49,
    "Q6_K": 1.51,
    "IQ2_XS": 1.51,
    "IQ2_XXS": 1.53,
    "Q4_1": 1.66,
    "Q8_0": 1.84,
    "IQ3_XXS": 2.03,
    "IQ3_S": 2.09,
}


def with_recipes(offered: Collection[str]) -> list[str]:
    """Return an engine's types, and the publishers' recipes that can be made from them."""
    return [*offered, *(name for name, base in RECIPES.items() if base in offered and name not in offered)]


def candidates(columns: int, *, two_bit: bool = False) -> tuple[str, ...]:
    """Return the types that rows of this length may get. With `two_bit`, that type joins the narrow ones."""
    if columns % 256 == 0:
        return WIDE_TYPES + CODEBOOK_TYPES
    return (*NARROW_TYPES, TWO_BIT_TYPE) if two_bit and columns % 64 == 0 else NARROW_TYPES


def shard_names(name: str) -> list[str]:
    """Return the names of all the shards in this file's set, or only its own name if it is not a shard."""
    if not (numbered := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.(gguf|safetensors)", name)):
        return [name]
    stem, count, suffix = numbered.groups()
    return [f"{stem}-{index + 1:05}-of-{count}.{suffix}" for index in range(int(count))] or [name]
