# Adds shardproxy to each Deployment that has the label shardproxy/sidecar=enabled.
# It needs a ConfigMap shardproxy with the key shardproxy.yaml, and a Secret
# shardproxy with the key password.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target:
      kind: Deployment
      labelSelector: shardproxy/sidecar=enabled
