# KubeRay 1.6 or later. Build Dockerfile.cpu as foretell:cpu, and make the two secrets first:
#   kubectl create secret generic foretell-access --from-file=keys.txt --from-file=tls.crt --from-file=tls.key
#   kubectl create secret generic foretell-ray --from-literal=auth_token="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: foretell
data:
  foretell.toml: |
    version = 1
    host = "0.0.0.0"
    front_doors = 2

    [asr]
    cpus = 2
    replicas = 2
    max_replicas = 16

    [limits]
    drain_seconds = 20

    [access]
    api_keys_file = "/etc/foretell/access/keys.txt"
    tls_certificate = "/etc/foretell/access/tls.crt"
    tls_key = "/etc/foretell/access/tls.key"
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foretell
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 9001}  # KubeRay's probes use it
    logging_config: {log_level: WARNING, enable_access_log: false}
    applications:
      - name: asr
        route_prefix: /asr
        import_path: foretell.services.applications:build
        args: {config: /etc/foretell/config/foretell.toml, name: asr}
      - name: edge
        route_prefix: null
        import_path: foretell.services.applications:build
        args: {config: /etc/foretell/config/foretell.toml, name: edge}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # The operator sends this token when it deploys the applications, and gives it to every container.
    authOptions: {mode: token, secretName: foretell-ray}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: foretell}
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: ray
              image: foretell:cpu
              resources:
                limits: {cpu: "2", memory: 4Gi}
              # The head's Service gets only these ports, and the operator looks `dashboard` up in it.
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &serve {name: serve, containerPort: 9001}
                - &grpc {name: foretell-grpc, containerPort: 50051}
                - &http {name: foretell-http, containerPort: 8000}
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: MALLOC_ARENA_MAX, value: "1"}
                - {name: RAY_ROTATION_MAX_BYTES, value: "16777216"}
              volumeMounts: &mounts
                - {name: config, mountPath: /etc/foretell/config}
                - {name: access, mountPath: /etc/foretell/access}
                - {name: cache, mountPath: /home/foretell/.cache}
          volumes: &volumes
            # The models. A shared PersistentVolumeClaim here spares each new pod their download.
            - name: cache
              emptyDir: {}
            - name: config
              configMap: {name: foretell}
            - name: access
              secret: {secretName: foretell-access}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {num-cpus: "2"}
        template:
          metadata:
            labels: {app: foretell}
          spec:
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray
                image: foretell:cpu
                # The default recognizer takes up to 1.9 GB of memory, and 3.5 GB of disk with its packed weights.
                resources:
                  requests: {ephemeral-storage: 5Gi}
                  limits: {cpu: "3", memory: 4Gi}
                ports: [*serve, *grpc, *http]
                env: *env
                volumeMounts: *mounts
            volumes: *volumes
---
# Serve chooses the nodes that get a front door, so the balancer must check /healthz on each pod.
# This headless service lists them all, for such a balancer or for gRPC's own round robin.
apiVersion: v1
kind: Service
metadata:
  name: foretell-doors
spec:
  clusterIP: None
  selector: {app: foretell}
  ports:
    - {name: grpc, port: 50051}
    - {name: https, port: 8000}
