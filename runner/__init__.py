"""Tokenizers, the generation loop, and the host, emulator and phone back ends."""
