"""Replacing deformable attention that other projects have written with `grid_sample`.

`libraries.py` says where to look, `layout.py` recognises the code, and `patch.py` sends its calls to `replacements.py`.
Only the last imports PyTorch.
"""
