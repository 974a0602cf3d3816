"""The tensor types that a tuned file is made of."""

# For rows that divide into blocks of 256, and for those that divide into blocks of 32 only.
WIDE_TYPES = ("Q4_K", "Q2_K", "Q3_K", "IQ4_XS", "Q5_K", "Q6_K", "Q8_0")
CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
NARROW_TYPES = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
FLOAT_TYPES = ("F32", "F16", "BF16")
ALL_TYPES = tuple(dict.fromkeys(WIDE_TYPES + CODEBOOK_TYPES + NARROW_TYPES + FLOAT_TYPES))
HIGHEST_TYPE, HIGHEST_BITS = "Q8_0", 8.5


def candidates(columns: int) -> tuple[str, ...]:
    return NARROW_TYPES if columns % 256 else WIDE_TYPES + CODEBOOK_TYPES
