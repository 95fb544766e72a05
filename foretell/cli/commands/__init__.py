"""One module for each command. Only the one that is being run is imported."""
