"""What the patches of several libraries have in common."""
