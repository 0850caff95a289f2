"""Proves how low the goal can be: by a linear relaxation, a tree of those, and then CP-SAT."""
