//! Creates a topic unless it exists, and prints its partitions.
//!
//! `cargo run -p larch-client --example admin -- 127.0.0.1:9092 orders`

use larch_client::{Client, ClientConfig, ErrorCode, NewTopic};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, brokers, topic] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: admin BROKERS TOPIC".into());
    };
    let admin = Client::connect(ClientConfig::new(brokers)).await?.admin();
    let wanted = NewTopic::new(topic).partitions(3).config("retention.ms", "86400000");
    match admin.create_topic(&wanted).await {
        Err(error) if error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS) => {}
        created => created?,
    }
    let described = admin.describe_topic(topic).await?;
    for (partition, offsets) in described.topic.partitions.iter().zip(described.offsets) {
        println!("{}: led by {:?}, holds {:?}", partition.index, partition.leader, offsets?);
    }
    Ok(())
}
