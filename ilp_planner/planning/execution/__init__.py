"""Plans the tables together with the dense model's traced memory and time."""
