"""Estimates what other actions would have earned: regret, action values, agent rollouts and forks."""
