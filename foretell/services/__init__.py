"""Ray Serve applications, the front door that users reach them through, and the launcher."""
