"""The Triton code that several families of operators share."""
