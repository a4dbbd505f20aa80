"""The one place where a trace gets eager's strides.

`rules` says how eager's kernels lay out their results, and `results` corrects fake tensors by them, for the tracers and
for the importer. `writes` keeps the strides of a tensor that is written, and `sampling` finds them for symbolic sizes.
"""
