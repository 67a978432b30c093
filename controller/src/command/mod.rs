//! The ways to change the metadata.
//!
//! A proposal is first planned against the current image, which is where names, configs, limits
//! and placement are decided. The plan's command goes into the Raft log, and applying it follows
//! only rules that never change.
//!
//! Invariant: [`Command`] and the types in it are a stored format. A variant is never altered or
//! reordered, nor is what it does; new behaviour is a new variant at the end.

mod brokers;
mod configs;
mod election;
mod fencing;
mod leaders;
mod operator;
mod placement;
mod reassign;
mod rebuild;
mod replicas;
pub(crate) mod samples;
mod security;
#[cfg(test)]
mod tests;
mod topics;
mod updates;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use larch_protocol::{BrokerEpoch, ClusterId, NodeId, ProducerId};
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Broker, Image, Rejection};

pub use brokers::*;
pub use configs::{AlterConfigs, ConfigChange, ConfigEdit, ConfigOp};
pub(crate) use fencing::RecoverQuorum;
pub use fencing::SetFenced;
pub use leaders::{ElectLeaders, Election};
pub use operator::{RaiseFormat, SetDraining, SetThrottle, UnregisterBroker};
pub use placement::{PARTITIONS_PER_CLUSTER_MAX, PARTITIONS_PER_TOPIC_MAX, Placement};
pub use reassign::Reassign;
pub use rebuild::{RebuildOrder, RebuildReplicas};
pub use replicas::*;
use security::ChangeSecurity;
pub use security::{
    ACLS_MAX, AlterQuotas, AlterUsers, BootstrapUser, CreateAcls, CredentialChange, DeleteAcls,
    NAME_BYTES_MAX, QUOTAS_MAX, RateChange, USERS_MAX, check_user_name,
};
pub use topics::{
    AtMost, CreatePartitions, CreateTopics, DeleteTopics, NewPartitions, NewTopic, TopicRef,
};
pub use updates::{Update, UpdatePartitions};

/// A result for each item of a batch, in the batch's order.
pub type Each<T = ()> = Vec<Result<T, Rejection>>;

/// A change to the metadata, for [`Controller::propose`](crate::Controller::propose).
pub trait Proposal: Clone + Send + 'static {
    /// What it gives when it is accepted.
    type Output: Send + 'static;

    /// Whether its plan depends on the image, so that no two such may be under way at once.
    #[doc(hidden)]
    const READS_IMAGE: bool;

    #[doc(hidden)]
    fn plan(self, image: &Image) -> Plan<Self::Output>;
}

/// What to log, and how to answer once it has been applied.
#[doc(hidden)]
pub struct Plan<T> {
    /// `None` if nothing is to change.
    pub(crate) command: Option<Command>,
    pub(crate) answer: Box<dyn FnOnce(Outcome) -> T + Send>,
}

impl<T: Send + 'static> Plan<Each<T>> {
    /// Plans a batch item by item, each against the image that the earlier ones leave. An item
    /// whose key appears twice is refused both times, as in Kafka.
    fn each<I, K: Ord + fmt::Display>(
        image: &Image,
        items: Vec<I>,
        key: impl Fn(&I) -> K,
        mut plan: impl FnMut(&mut Image, I) -> Result<(topics::TopicChange, T), Rejection>,
    ) -> Self {
        let mut uses = BTreeMap::new();
        items.iter().for_each(|item| *uses.entry(key(item)).or_insert(0usize) += 1);
        let (mut image, mut changes) = (image.clone(), Vec::new());
        let mut plan_item = |item| {
            let key = key(&item);
            require!(uses[&key] == 1, INVALID_REQUEST, "the request names topic {key} twice");
            let (change, output) = plan(&mut image, item)?;
            changes.push(change);
            Ok(output)
        };
        let results: Each<T> = items.into_iter().map(&mut plan_item).collect();
        let command = (!changes.is_empty()).then_some(Command::ChangeTopics(changes));
        Plan { command, answer: Box::new(|_| results) }
    }
}

impl Image {
    /// The image and the answer that a proposal would give. This image stays as it is, so
    /// dropping the new one makes a dry run.
    pub fn after<P: Proposal>(&self, proposal: P) -> Result<(Image, P::Output), Rejection> {
        let plan = proposal.plan(self);
        let (image, outcome) = match plan.command {
            Some(command) => command.apply_to(self)?,
            None => (self.clone(), Outcome::Done),
        };
        Ok((image, (plan.answer)(outcome)))
    }
}

/// What applying a command gives.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done,
    /// Nothing changed, because topics are no longer as the plan saw them.
    Stale,
    Sender(Sender),
    ProducerIds(Range<ProducerId>),
    Each(Each),
}

/// A proposal's output, which crosses Raft as an [`Outcome`].
trait Output {
    fn wrap(self) -> Outcome;
    fn fits(outcome: &Outcome) -> bool;
    fn unwrap(outcome: Outcome) -> Self;
}

impl Output for () {
    fn wrap(self) -> Outcome {
        Outcome::Done
    }

    fn fits(outcome: &Outcome) -> bool {
        matches!(outcome, Outcome::Done)
    }

    fn unwrap(_: Outcome) {}
}

macro_rules! outputs {
    ($($variant:ident($output:ty)),*) => {$(
        impl Output for $output {
            fn wrap(self) -> Outcome {
                Outcome::$variant(self)
            }

            fn fits(outcome: &Outcome) -> bool {
                matches!(outcome, Outcome::$variant(_))
            }

            fn unwrap(outcome: Outcome) -> Self {
                match outcome {
                    Outcome::$variant(output) => output,
                    other => unreachable!("a command gave another's outcome: {other:?}"),
                }
            }
        }
    )*};
}

outputs!(Sender(Sender), ProducerIds(Range<ProducerId>), Each(Each));

/// Declares the log's commands. Those listed are proposals that are logged as they are.
macro_rules! commands {
    ($($name:ident -> $output:ty,)*) => {
        /// What the Raft log holds.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub(crate) enum Command {
            ChangeTopics(Vec<topics::TopicChange>),
            /// Changes topics only if they are at this revision.
            ChangeTopicsAt(u64, Vec<topics::TopicChange>),
            $($name($name),)*
        }

        impl Command {
            /// A rejected command changes nothing.
            pub(crate) fn apply_to(&self, image: &Image) -> Result<(Image, Outcome), Rejection> {
                let mut image = image.clone();
                let outcome = match self {
                    Command::ChangeTopics(changes) => change_topics(&mut image, changes)?,
                    Command::ChangeTopicsAt(seen, _) if *seen != image.cluster.topics_revision => {
                        Outcome::Stale
                    }
                    Command::ChangeTopicsAt(_, changes) => {
                        image.cluster.topics_revision = image.cluster.topics_revision.saturating_add(1);
                        change_topics(&mut image, changes)?
                    }
                    $(Command::$name(command) => <$output>::wrap(command.apply(&mut image)?),)*
                };
                Ok((image, outcome))
            }

            /// Whether applying it can give this outcome, which a peer has reported.
            pub(crate) fn can_give(&self, outcome: &Outcome) -> bool {
                match self {
                    Command::ChangeTopics(_) | Command::ChangeTopicsAt(..) => {
                        matches!(outcome, Outcome::Done | Outcome::Stale)
                    }
                    $(Command::$name(_) => <$output>::fits(outcome),)*
                }
            }
        }

        impl fmt::Display for Command {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    Command::ChangeTopics(_) | Command::ChangeTopicsAt(..) => "ChangeTopics",
                    $(Command::$name(_) => stringify!($name),)*
                })
            }
        }

        $(impl Proposal for $name {
            type Output = $output;
            const READS_IMAGE: bool = false;

            fn plan(self, _: &Image) -> Plan<$output> {
                Plan { command: Some(Command::$name(self)), answer: Box::new(Output::unwrap) }
            }
        })*
    };
}

commands! {
    FormCluster -> (),
    RegisterBroker -> Sender,
    AddDir -> (),
    SetDirState -> (),
    SetDirFlags -> (),
    ForgetDir -> (),
    RecordReplicaDirs -> Each,
    BeginMove -> (),
    CancelMove -> (),
    CommitMove -> (),
    UpdatePartitions -> Each,
    ConfirmDeleted -> (),
    AllocateProducerIds -> Range<ProducerId>,
    SetFenced -> (),
    RecoverQuorum -> (),
    ElectLeaders -> Each,
    Reassign -> Each,
    SetThrottle -> (),
    SetDraining -> (),
    UnregisterBroker -> (),
    RaiseFormat -> (),
    ChangeSecurity -> (),
    BootstrapUser -> (),
    RebuildReplicas -> Each,
}

impl Command {
    /// Ties a planned command to the image that it was planned on.
    pub(crate) fn planned_on(self, image: &Image) -> Command {
        match self {
            Command::ChangeTopics(changes) => {
                Command::ChangeTopicsAt(image.cluster.topics_revision, changes)
            }
            other => other,
        }
    }

    /// Whether it may be sent again when nobody knows if it took effect.
    pub(crate) fn may_repeat(&self) -> bool {
        use Command::*;
        matches!(
            self,
            RegisterBroker(_)
                | AllocateProducerIds(_)
                | SetFenced(_)
                | SetThrottle(_)
                | SetDraining(_)
                | RaiseFormat(_)
                | BootstrapUser(_)
        )
    }
}

fn change_topics(image: &mut Image, changes: &[topics::TopicChange]) -> Result<Outcome, Rejection> {
    changes.iter().try_for_each(|change| change.apply(image).map(drop))?;
    image.drop_unused_dirs();
    Ok(Outcome::Done)
}

/// The broker that sends a command. Once it has registered again, the command is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sender {
    /// Its node id.
    pub node: NodeId,
    /// The epoch that its registration gave.
    pub epoch: BrokerEpoch,
}

impl Sender {
    fn broker(self, image: &Image) -> Result<&Broker, Rejection> {
        let Sender { node, epoch } = self;
        let broker = image.registered(node)?;
        let current = broker.epoch;
        require!(
            current == epoch,
            STALE_BROKER_EPOCH,
            "broker {node} is in epoch {current}, not {epoch}"
        );
        Ok(broker)
    }
}

/// Gives a new cluster its id. Repeating it changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormCluster {
    /// The cluster's id.
    pub cluster: ClusterId,
    /// Its first format version.
    pub format_version: u16,
}

impl FormCluster {
    fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        if image.cluster.id.is_none() {
            image.cluster.id = Some(self.cluster);
            image.cluster.format_version = self.format_version;
        }
        require_cluster(image, self.cluster)
    }
}

fn require_cluster(image: &Image, cluster: ClusterId) -> Result<(), Rejection> {
    require!(
        image.cluster.id == Some(cluster),
        INCONSISTENT_CLUSTER_ID,
        "this is cluster {}, not {cluster}",
        image.cluster_id()
    );
    Ok(())
}

/// Takes a block of producer ids that no one else has had or will get.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocateProducerIds {
    /// The broker that will hand them out.
    pub sender: Sender,
    /// How many.
    pub count: u32,
}

impl AllocateProducerIds {
    fn apply(&self, image: &mut Image) -> Result<Range<ProducerId>, Rejection> {
        self.sender.broker(image)?;
        let start = image.cluster.next_producer_id;
        let end = ProducerId(start.0.saturating_add(self.count.into()));
        require!(i64::try_from(end.0).is_ok(), UNKNOWN_SERVER_ERROR, "no producer ids are left");
        image.cluster.next_producer_id = end;
        Ok(start..end)
    }
}
