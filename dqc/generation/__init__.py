"""Ask any diffusers pipeline for samples: what to generate, and generating it."""
