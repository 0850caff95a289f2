"""The textbook integer program, and its solution by CP-SAT alone."""
