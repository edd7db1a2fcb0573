"""What happens to a model once it is loaded. Knows torch modules, and no upstream library."""
