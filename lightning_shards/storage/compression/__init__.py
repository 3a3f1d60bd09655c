"""Reading compressed files from any offset.

Each codec is a generator. It begins at a `DecoderStart`, and yields decompressed bytes and the starts that it passes.
"""
