"""Checkpoint reading and the one definition of the decoder."""
