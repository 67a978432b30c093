//! Larch beside Apache Kafka, under the same load.
