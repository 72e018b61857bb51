"""The code in stock operations that families share."""
