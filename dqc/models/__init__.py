"""What dqc reads of models and pipelines, and the request that runs through them. Nothing here quantizes."""
