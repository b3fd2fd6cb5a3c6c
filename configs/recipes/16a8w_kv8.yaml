# 16a8w with an 8-bit cache, for long contexts and for NPUs before V73.
weights: {bits: 8}
cache_bits: 8
max_kl: 0.5
