"""Saving captured programs: the variants that their declared sizes take, their shared tensors, and the file."""
