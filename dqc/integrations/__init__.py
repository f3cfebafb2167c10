"""dqc inside other libraries."""
