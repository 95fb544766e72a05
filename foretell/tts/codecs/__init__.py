"""From frames of codes to sound, a few frames at a time."""
