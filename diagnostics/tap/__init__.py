"""A recording proxy between a client and its server."""
