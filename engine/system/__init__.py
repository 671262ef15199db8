"""This machine: its cores, memory and GPUs, a cache on its disk, and the time that work takes on it."""
