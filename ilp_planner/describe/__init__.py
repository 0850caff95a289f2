"""Problems, results and ratings in words, which is how they print."""
