"""Checks of another runtime that need only its OpenAI-compatible endpoint."""
