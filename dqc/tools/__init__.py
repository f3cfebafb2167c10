"""What measures a model: metrics, comparisons and their reports."""
