# 4-bit weights with the NPU's two-level block scales, and an 8-bit head and cache.
weights: {bits: 4, block: 16}
cache_bits: 8
rounding: gptq
