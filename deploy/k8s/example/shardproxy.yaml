broker: amqp://shardproxy@rabbitmq:5672/
# This is the default. The account needs the tag management.
management: http://rabbitmq:15672
join: shardproxy-gossip:7946
log_format: json
policies:
  - queue: orders
    key: header:order-id
    shards: 16
    backend: quorum
