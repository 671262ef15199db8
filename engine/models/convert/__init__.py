"""Writing a safetensors checkpoint as a GGUF."""
