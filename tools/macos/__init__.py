"""Builds the extension and the simulator for Apple Silicon, on a machine that is not a Mac."""
