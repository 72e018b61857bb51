"""Stand-ins with the original implementations' own names and signatures, one module for each original."""
