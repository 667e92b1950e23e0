"""Benchmarks of the libraries that SpeedRun is compared with. Each script prints one rate."""
