image: registry.example.com/orders:dev
replicas: 2

shardproxy:
  image: registry.example.com/shardproxy:dev
  # The operator makes this Secret for the RabbitmqCluster named rabbitmq.
  secret: rabbitmq-default-user
  policies:
    - {queue: orders, key: "header:order-id", shards: 16}
