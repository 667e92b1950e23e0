"""Experiments that consist of several runs or studies: the benchmark suite and the search for an exploiter."""
