"""The web page in real browsers. Its tests use these modules too."""
