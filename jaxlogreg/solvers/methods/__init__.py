"""The optimisation methods. Each defines one step, and the runners in `runners/` repeat that step."""
