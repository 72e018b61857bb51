"""Max pooling over whole cells."""
