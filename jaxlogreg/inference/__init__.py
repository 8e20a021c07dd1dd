"""What is computed beside a fit: the generative classifier, the posterior, and scores."""
