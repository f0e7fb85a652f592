"""Puts the kernels into existing models, and leaves their parameters where they are."""
