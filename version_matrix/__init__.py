"""Data: the releases that each patch applies to, and the pinned stacks that the tests run on."""
