apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - gossip.yaml
  - network-policy.yaml
  - autoscaler.yaml
components:
  - ../sidecar
patches:
  - path: readiness.yaml
configMapGenerator:
  - name: shardproxy
    files: [shardproxy.yaml]
# Change both passwords, or leave this out and make the Secrets your own way.
secretGenerator:
  - name: shardproxy
    literals: [password=change-me]
  - name: orders
    literals: ["amqp-url=amqp://orders:change-me@127.0.0.1:5672/"]
images:
  - name: shardproxy
    newName: registry.example.com/shardproxy
  - name: orders
    newName: registry.example.com/orders
