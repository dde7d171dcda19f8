policies:
  - {queue: ^orders$, key: routing-key, shrads: 4}
