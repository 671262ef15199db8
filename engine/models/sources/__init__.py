"""Finding a model: on disk, in other programs' stores and on the hub."""
