# serve deploy deploy/serve.yaml. It needs one application for each table of foretell.toml, and `edge`.
# A relative `config` starts where the nodes were started.
http_options:
  host: 127.0.0.1
  port: 9001
grpc_options:
  port: 9000
  grpc_servicer_functions: [foretell.services.tunnel.add_to_server]
logging_config:
  log_level: WARNING
  enable_access_log: false
applications:
  - name: asr
    route_prefix: /asr
    import_path: foretell.services.applications:build
    args: {config: foretell.toml, name: asr}
  - name: edge
    route_prefix: null
    import_path: foretell.services.applications:build
    args: {config: foretell.toml, name: edge}
