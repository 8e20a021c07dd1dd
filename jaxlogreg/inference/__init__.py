"""What is computed beside a fit: the generative classifier and the posterior."""
