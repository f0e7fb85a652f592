"""Models whose experts stay on disk."""
