# 4-bit weights with a scale for each row, and an 8-bit head and cache.
weights: {bits: 4}
cache_bits: 8
rounding: gptq
