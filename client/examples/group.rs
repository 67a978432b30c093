//! Prints the records of a topic that the group `example` has not read yet, and commits them.
//!
//! `cargo run -p larch-client --example group -- 127.0.0.1:9092 orders`

use larch_client::{Client, ClientConfig, ConsumerConfig, GroupConfig, GroupEvent};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, brokers, topic] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: group BROKERS TOPIC".into());
    };
    let client = Client::connect(ClientConfig::new(brokers)).await?;
    let config =
        GroupConfig::new("example", [topic]).consumer(ConsumerConfig::new().stop_at_end(true));
    let mut consumer = client.group_consumer(config).await?;
    while let Some(event) = consumer.next().await? {
        match event {
            GroupEvent::Assigned(partitions) => println!("reading {partitions:?}"),
            GroupEvent::Record(it) => println!("{}:{} {:?}", it.partition, it.offset, it.value),
            GroupEvent::Revoking => consumer.commit().await?,
        }
    }
    consumer.commit().await?;
    Ok(consumer.close().await?)
}
