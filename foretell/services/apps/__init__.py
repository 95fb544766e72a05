"""One application for each modality, and what their replicas share."""
