"""Make pictures, clips or sound, and write them as files."""
