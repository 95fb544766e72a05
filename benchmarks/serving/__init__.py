"""The server under faults, overload and time."""
