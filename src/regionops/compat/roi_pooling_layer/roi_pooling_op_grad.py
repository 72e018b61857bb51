"""Callers import this to register the gradient. `roi_pooling_op.roi_pool` brings its own, so nothing is left to do."""
