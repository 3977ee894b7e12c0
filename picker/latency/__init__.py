"""What work costs on each endpoint, learnt from observed latencies."""
