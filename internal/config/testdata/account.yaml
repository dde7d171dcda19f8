broker_user: sidecar
broker_password: secret
