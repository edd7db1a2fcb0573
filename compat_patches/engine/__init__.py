"""Decides which patches apply, installs them as their modules are imported, and takes them off. Imports no torch."""
