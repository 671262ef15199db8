"""Conversations: their tree, their turns and their database."""
