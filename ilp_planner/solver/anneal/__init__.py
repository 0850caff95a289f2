"""Simulated annealing over options and slots. Its inner loop is compiled/moves.c."""
