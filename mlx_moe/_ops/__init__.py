"""The public ops: each passes its arguments to the extension, and supplies its gradient."""
