"""`import triton` loads its benchmark helpers, which would bring these into a program that does not use them."""

excludedimports = ["matplotlib", "pandas", "torch"]
