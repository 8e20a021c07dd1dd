"""How a fit gets its status: the stopping rule, the guards, and the review that applies them."""
