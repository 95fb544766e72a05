# serve deploy deploy/serve.yaml. It needs one application for each table of foretell.toml, and `edge`.
# A relative `config` starts where the nodes were started.
proxy_location: Disabled
logging_config:
  log_level: WARNING
  enable_access_log: false
applications:
  - name: asr
    route_prefix: null
    import_path: foretell.services.applications:build
    args: {config: foretell.toml, name: asr}
  - name: edge
    route_prefix: null
    import_path: foretell.services.applications:build
    args: {config: foretell.toml, name: edge}
