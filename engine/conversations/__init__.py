"""Conversations: their tree, their turns and their database."""

from tokenglass.engine.conversations.tree import *  # noqa: F403
