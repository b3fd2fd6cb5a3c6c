"""Shard plan, lowering to QNN, compiling, program assembly and the bundle."""
