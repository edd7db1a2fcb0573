"""From a checkpoint's files and settings to packed layers in an empty model. Knows no transformers."""
