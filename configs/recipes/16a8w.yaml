# The most accurate: 8-bit weights with a scale for each row, and a 16-bit cache.
weights: {bits: 8}
cache_bits: 16
max_kl: 0.25
