"""The checkpoint that a GGUF was converted from, as a reference: opening it, reading its tensors and running it."""
