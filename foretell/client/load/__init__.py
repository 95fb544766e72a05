"""A load generator: live streams at speaking pace, and the latencies that their users would see."""
