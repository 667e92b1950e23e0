"""The scripted policies.

A policy maps one seat's observation to an action distribution. Each `fill_*_distribution` function adds probabilities
to a `distribution` record that its caller has cleared. Its inputs are the seat's `private_state`, the `public_states`
of all seats, and the episode's `trust` matrix. docs/reference/opponents.md specifies the opponents and the baselines.
"""
