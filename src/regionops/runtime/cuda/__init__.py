"""The Triton side of the runtime."""
