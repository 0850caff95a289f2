"""Proves how low the goal can be: by branch and bound on an LP, then exhaustively or by CP-SAT."""
