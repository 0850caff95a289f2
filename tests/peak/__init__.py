"""Holds planned memory against the peak of real training steps."""
