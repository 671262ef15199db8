"""Text to tokens and back, for any vocabulary."""
