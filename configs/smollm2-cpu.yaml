# What `erne serve` runs by default:  serve run configs/smollm2-cpu.yaml
proxy_location: HeadOnly
http_options:
  host: &host 127.0.0.1
  port: &port 8000
grpc_options:
  port: &grpc_port 9000
  grpc_servicer_functions: [erne_cluster.services.add_services]
logging_config:
  enable_access_log: false

applications:
  - name: erne
    import_path: erne_cluster.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      speculation: auto
      drafter: remote
      device: cpu
      host: *host
      port: *port
      grpc_port: *grpc_port
