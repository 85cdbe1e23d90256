"""Grouping KV heads, and merging each group into one."""
