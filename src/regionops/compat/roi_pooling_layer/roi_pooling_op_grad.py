"""The original registers the gradient when this module is imported.

Here the module is empty, because `roi_pooling_op.roi_pool` has its gradient already.
"""
