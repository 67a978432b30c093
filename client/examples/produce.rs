//! Sends ten keyed records, and prints where each one went.
//!
//! `cargo run -p larch-client --example produce -- 127.0.0.1:9092 orders`

use larch_client::{Client, ClientConfig, Codec, DeliveryError, ProducerConfig, Record};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, brokers, topic] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: produce BROKERS TOPIC".into());
    };
    let client = Client::connect(ClientConfig::new(brokers)).await?;
    let producer = client.producer(ProducerConfig::new().codec(Codec::Zstd)).await?;

    // Queue everything before awaiting any result, so that records share batches.
    let mut deliveries = Vec::new();
    for order in 0..10 {
        let (key, value) = (format!("customer-{}", order % 3), format!("order {order}"));
        deliveries.push(producer.send(Record::to(topic).key(&key).value(&value)).await?);
    }
    for (order, delivery) in deliveries.into_iter().enumerate() {
        match delivery.await {
            Ok(ack) => println!("order {order}: partition {}, {:?}", ack.partition, ack.offset),
            Err(DeliveryError::Failed(cause)) => println!("order {order} can be resent: {cause}"),
            Err(DeliveryError::Unknown(cause)) => println!("order {order} needs a look: {cause}"),
        }
    }
    Ok(producer.close().await?)
}
