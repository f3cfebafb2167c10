"""C++ kernels for x86 CPUs, built on first use for the instructions that torch itself uses."""
