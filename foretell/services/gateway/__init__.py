"""The one public HTTP port: other makers' protocols and the web page, as clients of the gRPC port."""
