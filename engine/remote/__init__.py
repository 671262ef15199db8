"""Other runtimes, through their OpenAI-compatible endpoint."""
