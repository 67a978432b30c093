//! Brokers' heartbeats, and the fencing of those that fall silent.
//!
//! Invariant: silence counts only while this node could have heard: it was running, and a voter.
//! Heartbeats live in memory alone, so an idle cluster writes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use larch_protocol::{BrokerEpoch, NodeId};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::Node;
use crate::error::rejection;
use crate::peer::message::{Reply, Request};
use crate::{Command, Image, Rejection, Sender, SetFenced};

/// A session for each broker that is not fenced.
#[derive(Default)]
pub(super) struct Sessions(Mutex<BTreeMap<NodeId, Session>>);

struct Session {
    epoch: BrokerEpoch,
    /// When the broker last showed life in that epoch.
    heard: Instant,
    metadata_full: bool,
}

impl Sessions {
    /// Opens and ends sessions to match an image, and gives the brokers that have been silent.
    fn silent(&self, image: &Image, span: Duration) -> Vec<Sender> {
        let mut sessions = self.0.lock();
        sessions.retain(|&node, session| {
            image.broker(node).is_some_and(|broker| !broker.fenced && broker.epoch == session.epoch)
        });
        for broker in image.brokers().filter(|broker| !broker.fenced) {
            let new = Session { epoch: broker.epoch, heard: Instant::now(), metadata_full: false };
            sessions.entry(broker.id).or_insert(new);
        }
        let silent = sessions.iter().filter(|(_, session)| session.heard.elapsed() >= span);
        silent.map(|(&node, session)| Sender { node, epoch: session.epoch }).collect()
    }

    pub(super) fn is_full(&self, node: NodeId) -> bool {
        self.0.lock().get(&node).is_some_and(|session| session.metadata_full)
    }
}

fn superseded(Sender { node, epoch }: Sender, current: BrokerEpoch) -> Rejection {
    rejection!(
        STALE_BROKER_EPOCH,
        "broker {node} has registered again, in epoch {current}; this process has epoch {epoch}"
    )
}

fn removed(Sender { node, .. }: Sender) -> Rejection {
    rejection!(BROKER_ID_NOT_REGISTERED, "an operator has removed broker {node} from the cluster")
}

impl Node {
    /// Takes a heartbeat, and answers with the broker's latest registration.
    pub(super) fn hear(&self, sender: Sender, metadata_full: bool) -> Reply {
        if let Some(session) = self.sessions.0.lock().get_mut(&sender.node)
            && session.epoch == sender.epoch
        {
            (session.heard, session.metadata_full) = (Instant::now(), metadata_full);
        }
        let image = self.image();
        match image.broker(sender.node) {
            // An image that has yet to show the registration says nothing.
            None if image.cluster.last_broker_epoch >= sender.epoch => Reply::Removed,
            broker => Reply::Heartbeat(broker.map(|broker| broker.epoch)),
        }
    }

    /// Runs on every node, so that a new leader knows who has been silent, and for how long.
    pub(super) async fn fence_the_silent(&self) {
        let (session, beat) = (self.link.session_timeout, self.link.beat());
        let mut suspects = Vec::new();
        loop {
            let before = Instant::now();
            sleep(beat).await;
            let paused = before.elapsed() > session / 2;
            if paused || !self.quorum.members().voter_ids().contains(&self.link.own.id()) {
                self.sessions.0.lock().clear();
            }
            // Each is suspected by a confirmed leader a beat before it is fenced, so that one who
            // was itself cut off first hears the heartbeats that resume.
            let suspected = std::mem::take(&mut suspects);
            let silent = self.sessions.silent(&self.image(), session - beat);
            if silent.is_empty()
                || !self.believes_to_lead()
                || !matches!(timeout(beat * 2, self.quorum.confirm_lead()).await, Ok(Some(_)))
            {
                continue;
            }
            suspects = silent;
            for sender in self.sessions.silent(&self.image(), session) {
                if suspected.contains(&sender) {
                    let fence = Arc::new(Command::SetFenced(SetFenced { sender, fenced: true }));
                    if let Ok(Ok(Reply::Written(_, Ok(_)))) =
                        timeout(session, self.write(fence)).await
                    {
                        self.sessions.0.lock().remove(&sender.node);
                        tracing::warn!("fenced broker {}: silent for {session:?}", sender.node);
                    }
                }
            }
        }
    }

    pub async fn heartbeats(&self, sender: Sender) -> Rejection {
        tokio::select! {
            why = self.beat_until_superseded(sender) => why,
            why = self.unfence_until_superseded(sender) => why,
        }
    }

    /// The voters' answers tell a node that was replaced or removed, and so gets no more images.
    async fn beat_until_superseded(&self, sender: Sender) -> Rejection {
        if self.link.peers.is_none() {
            return std::future::pending().await;
        }
        let (link, mut calls) = (&self.link, FuturesUnordered::new());
        let mut beats = interval(link.beat());
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = beats.tick(), if !*self.stopping.borrow() => {}
                Some(reply) = calls.next() => match reply {
                    Ok(Reply::Heartbeat(Some(current))) if current > sender.epoch => {
                        return superseded(sender, current);
                    }
                    Ok(Reply::Removed) => return removed(sender),
                    _ => continue,
                },
                else => std::future::pending().await,
            }
            let metadata_full = self.is_stalled();
            self.hear(sender, metadata_full);
            let members = self.quorum.members();
            let voters = members.voter_ids();
            for (id, member) in members.nodes {
                if voters.contains(&id) && id != link.own.id() {
                    let request = Request::Heartbeat { sender, metadata_full };
                    let patience = link.session_timeout;
                    calls.push(
                        async move { link.call_member(id, &member, request, patience).await },
                    );
                }
            }
        }
    }

    async fn unfence_until_superseded(&self, sender: Sender) -> Rejection {
        let mut images = self.images.clone();
        loop {
            let broker = images.borrow_and_update().broker(sender.node).cloned();
            match broker {
                Some(broker) if broker.epoch > sender.epoch => {
                    return superseded(sender, broker.epoch);
                }
                Some(broker) if broker.fenced => {
                    let unfence = self.propose(SetFenced { sender, fenced: false });
                    if self.within(self.link.session_timeout, unfence).await.is_ok() {
                        tracing::info!("this broker was fenced, and is back in service");
                    }
                    sleep(self.link.beat()).await;
                }
                _ if images.changed().await.is_err() => std::future::pending().await,
                _ => {}
            }
        }
    }

    pub async fn retire(&self, sender: Sender, patience: Duration) {
        if self.link.peers.is_none()
            || self.voters_online() * 2 <= self.quorum.members().voter_ids().len()
        {
            return;
        }
        let retire = async {
            let fenced = self.propose(SetFenced { sender, fenced: true }).await;
            if self.believes_to_lead() {
                self.hand_over().await;
            }
            fenced
        };
        if let Err(cause) = self.within(patience.min(self.link.session_timeout / 2), retire).await {
            tracing::info!("stopping without a full handover: {cause}");
        }
    }
}
