"""Loads models from checkpoints as their publishers saved them, in any program."""
