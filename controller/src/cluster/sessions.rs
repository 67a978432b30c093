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

/// For each broker that is not fenced, its epoch and when it last showed life in it.
#[derive(Default)]
pub(super) struct Sessions(Mutex<BTreeMap<NodeId, (BrokerEpoch, Instant)>>);

impl Sessions {
    /// Opens and ends sessions to match an image, and gives the brokers that have been silent.
    fn silent(&self, image: &Image, span: Duration) -> Vec<Sender> {
        let mut sessions = self.0.lock();
        sessions.retain(|&node, (epoch, _)| {
            image.broker(node).is_some_and(|broker| !broker.fenced && broker.epoch == *epoch)
        });
        for broker in image.brokers().filter(|broker| !broker.fenced) {
            sessions.entry(broker.id).or_insert((broker.epoch, Instant::now()));
        }
        let silent = sessions.iter().filter(|(_, (_, heard))| heard.elapsed() >= span);
        silent.map(|(&node, &(epoch, _))| Sender { node, epoch }).collect()
    }
}

impl Node {
    /// Takes a heartbeat, and gives the epoch of the broker's latest registration.
    pub(super) fn hear(&self, sender: Sender) -> Option<BrokerEpoch> {
        if let Some((epoch, heard)) = self.sessions.0.lock().get_mut(&sender.node)
            && *epoch == sender.epoch
        {
            *heard = Instant::now();
        }
        self.image().broker(sender.node).map(|broker| broker.epoch)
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
        let Sender { node, epoch } = sender;
        let current = tokio::select! {
            current = self.beat_until_superseded(sender) => current,
            current = self.unfence_until_superseded(sender) => current,
        };
        rejection!(
            STALE_BROKER_EPOCH,
            "broker {node} has registered again, in epoch {current}; this process has epoch {epoch}"
        )
    }

    /// The voters' answers tell a node that was replaced, and so gets no more images.
    async fn beat_until_superseded(&self, sender: Sender) -> BrokerEpoch {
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
                    Ok(Reply::Heartbeat(Some(current))) if current > sender.epoch => return current,
                    _ => continue,
                },
                else => std::future::pending().await,
            }
            self.hear(sender);
            let members = self.quorum.members();
            let voters = members.voter_ids();
            for (id, member) in members.nodes {
                if voters.contains(&id) && id != link.own.id() {
                    let (request, patience) = (Request::Heartbeat(sender), link.session_timeout);
                    calls.push(
                        async move { link.call_member(id, &member, request, patience).await },
                    );
                }
            }
        }
    }

    async fn unfence_until_superseded(&self, sender: Sender) -> BrokerEpoch {
        let mut images = self.images.clone();
        loop {
            let broker = images.borrow_and_update().broker(sender.node).cloned();
            match broker {
                Some(broker) if broker.epoch > sender.epoch => return broker.epoch,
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
