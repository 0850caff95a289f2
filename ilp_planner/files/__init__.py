"""Reads and writes plan and problem files, and reads table lists, logs and checkpoints."""
