"""What a packed model needs in order to be trained, in one process or several, and exported afterwards."""
