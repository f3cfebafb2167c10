"""Time methods beside the dense model and beside other tools."""
