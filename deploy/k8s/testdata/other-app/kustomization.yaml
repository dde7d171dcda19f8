namePrefix: shop-
resources: [deployments.yaml]
components: [../../sidecar]
configMapGenerator:
  - name: shardproxy
    literals: ["shardproxy.yaml=broker: amqp://shardproxy@rabbitmq/"]
secretGenerator:
  - name: shardproxy
    literals: [password=test]
