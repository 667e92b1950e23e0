"""Records and presents the metrics, curves and code history of a training run."""
