"""A load generator: live streams at speaking pace, and the delays that their listeners would see."""
