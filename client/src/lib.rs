//! An async Kafka client, and Larch's producer, consumer and admin programs.
