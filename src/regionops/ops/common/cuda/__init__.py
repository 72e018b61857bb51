"""The Triton code that pooling operators share."""
