"""The planner: a Bayesian belief over hidden state, and a Monte Carlo search over actions."""
