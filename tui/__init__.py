"""The Textual app."""

import tokenglass.configs.moved  # noqa: F401
