"""The Triton source. Imported only once Triton is known to serve the device."""
