"""The `original` group of checks: a GGUF against the checkpoint that it was converted from."""
