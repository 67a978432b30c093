//! Prints the last five records of each partition of a topic.
//!
//! `cargo run -p larch-client --example consume -- 127.0.0.1:9092 orders`

use larch_client::{Client, ClientConfig, ConsumerConfig, Start};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, brokers, topic] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: consume BROKERS TOPIC".into());
    };
    let client = Client::connect(ClientConfig::new(brokers)).await?;
    let mut consumer = client.consumer(ConsumerConfig::new().stop_at_end(true));
    consumer.assign_topic(topic, Start::Last(5)).await?;
    while let Some(record) = consumer.next().await? {
        println!("{}:{} {:?} {:?}", record.partition, record.offset, record.key, record.value);
    }
    Ok(())
}
