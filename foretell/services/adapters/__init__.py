"""Other makers' protocols, translated to Foretell's own."""
