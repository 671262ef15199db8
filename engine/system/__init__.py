"""This machine: its cores, its GPUs, and time limits on a process."""
