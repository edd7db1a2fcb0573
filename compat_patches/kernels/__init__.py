"""Matrix products straight from packed weights. Nothing here knows an upstream library."""
