"""Checks that only ask questions and read the replies, so they serve a local model and a server alike."""
