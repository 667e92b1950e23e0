"""A value function that is fitted on the simulator, and that values every move of a decision."""
