"""The decode loop on a real decoder: pass costs, batching and drafters."""
