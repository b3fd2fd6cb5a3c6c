# Few bytes a pass: large blocks, a 4-bit head and an 8-bit cache.
weights: {bits: 4, block: 64}
head: {bits: 4, block: 64}
cache_bits: 8
rounding: gptq
