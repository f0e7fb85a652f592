"""Times the ways to run an expert layer on this machine, and remembers the winners."""
