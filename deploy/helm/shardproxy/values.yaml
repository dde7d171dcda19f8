# A chart that depends on this one sets these under the key "shardproxy".

# No image is published, so name your own.
image: ""
# A Secret with the keys username, password, host and port. The RabbitMQ Cluster Operator makes one, NAME-default-user.
secret: ""
vhost: /
# Set this where the Secret's port is the one for TLS.
tls: false
# The sidecar's policies, as in its own file.
policies: []
# Any other of its settings. With broker here, the Secret needs no host and no port.
settings:
  listen: 127.0.0.1:5672
  # SIGTERM comes once the app has exited, so there is nobody left to serve.
  grace: 2s
# The kubelet probes this port at the pod's address. Keys are hidden there without a login.
adminPort: 15680
# Makes the pod unready while the broker is out of reach, which pauses a rollout.
readiness: false
# No CPU limit: a throttled sidecar misses heartbeats and loses its shards.
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 384Mi}
goMemLimit: 256MiB
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
# More variables and mounts for the container, such as a password from another Secret, or a certificate.
env: []
volumeMounts: []
