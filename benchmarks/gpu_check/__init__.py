"""Test and time dqc on this machine's GPU, within nine minutes and with no network. See docs/gpu-check.md."""
