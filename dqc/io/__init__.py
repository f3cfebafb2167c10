"""Text files, sizes, progress, the one keyed cache, and the one way to publish an output."""
