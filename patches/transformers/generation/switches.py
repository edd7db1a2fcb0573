"""The patch `transformers.fused-decoding` gives this module the attribute `fuse`, for as long as it is on."""
