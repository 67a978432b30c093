# Three brokers for development, with no TLS and no logins:
#     docker compose -f packaging/docker/compose.yaml up --build --wait
#
# From the host:            127.0.0.1:19092, 127.0.0.1:29092, 127.0.0.1:39092
# From other containers:    larch-1:9092, larch-2:9092, larch-3:9092, on the network larch_default
# The status page:          http://127.0.0.1:19644
#
# A client is told the addresses of the listener that it came in by, hence two on each broker.
name: larch

x-broker: &broker
  build:
    context: ../..
    dockerfile: packaging/docker/Dockerfile
  restart: on-failure
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 30s

x-cluster: &cluster
  LARCH_CLUSTER__BIND: 0.0.0.0:9094
  LARCH_CLUSTER__VOTERS: '["1@larch-1:9094", "2@larch-2:9094", "3@larch-3:9094"]'
  LARCH_CLUSTER__INSECURE: "true"
  LARCH_HTTP__BIND: 0.0.0.0:9644
  LARCH_HTTP__AUTH: none

services:
  larch-1:
    <<: *broker
    ports: ["127.0.0.1:19092:19092", "127.0.0.1:19644:9644"]
    volumes: ["data-1:/var/lib/larch"]
    environment:
      <<: *cluster
      LARCH_NODE_ID: "1"
      LARCH_CLUSTER__ADVERTISE: larch-1:9094
      LARCH_LISTENERS: >-
        [{ name = "containers", bind = "0.0.0.0:9092", advertise = "larch-1:9092" },
        { name = "host", bind = "0.0.0.0:19092", advertise = "127.0.0.1:19092" }]

  larch-2:
    <<: *broker
    ports: ["127.0.0.1:29092:29092", "127.0.0.1:29644:9644"]
    volumes: ["data-2:/var/lib/larch"]
    environment:
      <<: *cluster
      LARCH_NODE_ID: "2"
      LARCH_CLUSTER__ADVERTISE: larch-2:9094
      LARCH_LISTENERS: >-
        [{ name = "containers", bind = "0.0.0.0:9092", advertise = "larch-2:9092" },
        { name = "host", bind = "0.0.0.0:29092", advertise = "127.0.0.1:29092" }]

  larch-3:
    <<: *broker
    ports: ["127.0.0.1:39092:39092", "127.0.0.1:39644:9644"]
    volumes: ["data-3:/var/lib/larch"]
    environment:
      <<: *cluster
      LARCH_NODE_ID: "3"
      LARCH_CLUSTER__ADVERTISE: larch-3:9094
      LARCH_LISTENERS: >-
        [{ name = "containers", bind = "0.0.0.0:9092", advertise = "larch-3:9092" },
        { name = "host", bind = "0.0.0.0:39092", advertise = "127.0.0.1:39092" }]

volumes:
  data-1:
  data-2:
  data-3:
