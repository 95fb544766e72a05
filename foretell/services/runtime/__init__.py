"""Ray: the driver that owns it, its environment, and the deployments that Serve keeps running."""
