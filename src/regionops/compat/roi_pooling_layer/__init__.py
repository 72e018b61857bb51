"""The `roi_pooling_layer` package of Faster-RCNN_TF and SubCNN_TF. Its two modules are imported by name."""
