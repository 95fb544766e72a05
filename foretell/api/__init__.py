"""Options, events and errors: the vocabulary shared by the pipelines, the clients and the wire."""
