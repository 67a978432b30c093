//! Copies the values of one topic to another in capitals, each exactly once, however often this
//! program is killed. Several can run at once, each under a name of its own.
//!
//! `cargo run -p larch-client --example transform -- 127.0.0.1:9092 orders loud-orders worker-1`

use std::time::Duration;

use larch_client::{
    Client, ClientConfig, CommitError, ConsumedRecord, Error, GroupConfig, GroupConsumer,
    GroupEvent, Record, Transaction, TransactionConfig,
};

const RECORDS_PER_TRANSACTION_MAX: usize = 10_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, brokers, input, output, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: transform BROKERS INPUT OUTPUT NAME".into());
    };
    let client = Client::connect(ClientConfig::new(brokers)).await?;
    // The producer comes first: it ends what its last run left open, which the consumer waits for.
    let mut producer = client.transactional_producer(TransactionConfig::new(name)).await?;
    let mut consumer = client.group_consumer(GroupConfig::new("transform", [input])).await?;

    // No transaction is open across a call of `next`, so a rebalance needs no care.
    while let Some(event) = consumer.next().await? {
        let GroupEvent::Record(first) = event else { continue };
        let mut records = vec![first];
        while records.len() < RECORDS_PER_TRANSACTION_MAX
            && let Some(record) = consumer.next_fetched()?
        {
            records.push(record);
        }

        let mut transaction = producer.begin().await?;
        let mut outcome = match fill(&mut transaction, output, &records, &mut consumer).await {
            Ok(()) => transaction.commit().await,
            Err(cause) => {
                Err(CommitError::Failed(transaction.abort().await.err().unwrap_or(cause)))
            }
        };
        while matches!(&outcome, Err(CommitError::Unknown(cause)) if cause.is_retriable()) {
            outcome = producer.commit_again().await;
        }
        match outcome {
            Ok(()) => println!("committed {} records", records.len()),
            Err(CommitError::Failed(cause)) if may_pass(&cause) => {
                eprintln!("reading {} records again: {cause}", records.len());
                consumer.rewind().await?;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Err(error) => return Err(error.to_string().into()),
        }
    }
    Ok(())
}

async fn fill(
    transaction: &mut Transaction<'_>,
    output: &str,
    records: &[ConsumedRecord],
    consumer: &mut GroupConsumer,
) -> Result<(), Error> {
    for value in records.iter().filter_map(|record| record.value.as_ref()) {
        transaction.send(Record::to(output).value(&value.to_ascii_uppercase())).await?;
    }
    transaction.send_offsets(consumer).await
}

fn may_pass(cause: &Error) -> bool {
    cause.is_retriable() || matches!(cause, Error::PartitionsLost { .. })
}
