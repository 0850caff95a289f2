"""The inner loops that are written in C. setup.py builds them into one library."""
