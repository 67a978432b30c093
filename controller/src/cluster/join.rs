//! Forming a cluster, joining one, and finding it again after a restart.
//!
//! Invariant: only the listed voter with the lowest id forms a cluster, and only when every listed
//! voter has shown that it was never in one. Every node's directory id is durable before it is
//! shown, so after a crash each finds itself in what was formed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use larch_protocol::ClusterId;
use tokio::time::{Instant, sleep, timeout};

use super::Node;
use crate::peer::Link;
use crate::peer::message::{Greeting, LeaderRequest, Origin, Reply, Request, Response};
use crate::store::Store;
use crate::store::format::{FOUNDING_TERM, Log, Member, Members, NO_CLUSTER};
use crate::{Command, ControllerError, FORMAT_VERSION, FormCluster, Options};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const FIRST_REPORT_AFTER: Duration = Duration::from_secs(2);
const REPORT_PAUSE: Duration = Duration::from_secs(10);

/// What a step came to, or what it is waiting for.
type Step<T> = Result<Result<T, String>, ControllerError>;

/// Repeats a step until it is done, and says now and then what it is waiting for.
async fn persist<T, F: Future<Output = Step<T>>>(
    mut step: impl FnMut() -> F,
) -> Result<T, ControllerError> {
    let mut report_due = Instant::now() + FIRST_REPORT_AFTER;
    loop {
        match step().await? {
            Ok(done) => return Ok(done),
            Err(awaited) if report_due <= Instant::now() => {
                tracing::warn!("waiting {awaited}");
                report_due = Instant::now() + REPORT_PAUSE;
            }
            Err(_) => {}
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Makes sure that the directory is in a cluster, by forming or joining one if it is not.
pub async fn enter_cluster(store: &mut Store, options: &Options) -> Result<(), ControllerError> {
    if store.identity.cluster != NO_CLUSTER {
        return Ok(());
    }
    let link = Link::new(store, options);
    link.peers.as_ref().inspect(|peers| peers.service.attach(link.clone(), None));
    let (cluster, log) = persist(|| find_cluster(&link)).await?;
    store.enter(cluster, log).await
}

async fn find_cluster(link: &Link) -> Step<(ClusterId, Log)> {
    let own = &link.own;
    let alone = own.cluster.is_none() && link.contacts().iter().all(|(node, _)| *node == own.node);
    if alone && link.peers.is_some() {
        // It may be the wiped founder of a cluster that has grown since, and whose members call it.
        sleep(link.session_timeout / 2).await;
    }
    let caller = link.missed_by();
    if alone && caller.is_none() {
        return Ok(Ok(found(std::iter::once(own))));
    }
    let listed = link.contacts().iter().map(|(_, address)| address.clone());
    let survey = Survey::of(link, listed.chain(caller).collect()).await;
    survey.require_not_foreign(link, false)?;
    let is_rival = |it: &&Origin| it.node == own.node && it.metadata_dir != own.metadata_dir;
    if let Some(rival) = survey.greeted().map(|(from, _)| from).find(is_rival) {
        let (node, address) = (own.node, rival.address.clone());
        return Err(ControllerError::NodeIdInUse { node, address });
    }

    let formed = || survey.greeted().filter_map(|(from, _)| from.cluster.zip(from.lineage));
    let Some((cluster, lineage)) = formed().max() else {
        let called = || Err(format!("for the cluster that has called this node: {survey}"));
        return Ok(if alone { called() } else { survey.form(link) });
    };
    if formed().any(|(other, _)| other != cluster) {
        return Ok(Err(format!("for the listed voters to be of one cluster: {survey}")));
    }
    let is_current = |from: &Origin| (from.cluster, from.lineage) == (Some(cluster), Some(lineage));
    let current = || survey.greeted().filter(|(from, _)| is_current(from)).map(|(_, it)| it);
    let entered = (cluster, Log { lineage, ..Log::default() });
    // A first voter cannot wait for a leader, since there may be none without its vote.
    if current().any(|greeting| greeting.members.nodes.contains_key(&own.id())) {
        return Ok(Ok(entered));
    }
    let leaders = current().filter_map(|greeting| greeting.leader_address.clone()).collect();
    Ok(ask_to_join(link, leaders, is_current, &survey).await?.map(|_| entered))
}

/// A new cluster's id, and its first entries. The first voter is this node.
fn found<'a>(voters: impl Iterator<Item = &'a Origin>) -> (ClusterId, Log) {
    let voters: Vec<_> = voters.map(|it| (it.id(), Member::from(it))).collect();
    let (cluster, founder, mut log) = (ClusterId::random(), voters[0].0, Log::default());
    let form = Command::FormCluster(FormCluster { cluster, format_version: FORMAT_VERSION });
    log.decree(FOUNDING_TERM, founder, Members::all_voters(voters.into_iter().collect()), form);
    (cluster, log)
}

/// Asks those said to lead for a place. Gives the index at which this node has it.
async fn ask_to_join(
    link: &Link,
    leaders: BTreeSet<String>,
    is_current: impl Fn(&Origin) -> bool,
    survey: &Survey,
) -> Step<u64> {
    let mut awaited = format!("for a quorum of the voters: {survey}");
    for address in leaders {
        let request = Request::Leader(LeaderRequest::Join);
        let response = link.call(&address, None, request, link.session_timeout).await;
        if let Some(response) = response.ok().filter(|it| is_current(&it.from)) {
            match admission(link, response.reply)? {
                Ok(index) => return Ok(Ok(index)),
                Err(cause) => awaited = format!("for the leader at {address} ({cause}): {survey}"),
            }
        }
    }
    Ok(Err(awaited))
}

fn admission(link: &Link, reply: Reply) -> Step<u64> {
    Ok(match reply {
        Reply::At(index) => Ok(index),
        Reply::IdInUse(address) => {
            return Err(ControllerError::NodeIdInUse { node: link.own.node, address });
        }
        Reply::Later(cause) | Reply::Refused(cause) => Err(cause),
        Reply::Rejected(rejection) => Err(rejection.message),
        _ => Err(super::forward::misfit().message),
    })
}

/// Refuses a copy of a directory whose original is still running at the recorded address.
pub(super) async fn require_no_twin(link: &Link, members: &Members) -> Result<(), ControllerError> {
    let own = &link.own;
    if let Some(Member { address, .. }) = members.nodes.get(&own.id())
        && !address.is_empty()
        && *address != own.address
        && let Ok(Response { from, .. }) = greet(link, address).await
        && from.id() == own.id()
    {
        return Err(ControllerError::NodeIdInUse { node: own.node, address: from.address });
    }
    Ok(())
}

pub(super) async fn greet(link: &Link, address: &str) -> Result<Response, String> {
    link.call(address, None, Request::Hello, link.session_timeout / 3).await
}

impl Node {
    /// Returns when the leader has this node's address, and the image is current.
    pub async fn rejoin(&self) -> Result<(), ControllerError> {
        if self.is_only_voter() {
            self.quorum.elect().await?;
            self.catch_up().await.map_err(|it| ControllerError::Stopped(it.message))?;
        } else if self.link.peers.is_none() {
            return Err(ControllerError::Stopped(
                "the metadata directory belongs to a cluster with other voters; configure the \
                 cluster listener, or recover the quorum if they are gone for good"
                    .into(),
            ));
        }
        match self.link.peers {
            Some(_) => persist(|| self.try_to_rejoin()).await,
            None => Ok(()),
        }
    }

    async fn try_to_rejoin(&self) -> Step<()> {
        let (link, members) = (&*self.link, self.quorum.members());
        let mut addresses: BTreeMap<_, _> = link.contacts().iter().cloned().collect();
        addresses.remove(&link.own.node);
        let mut addresses: BTreeSet<_> = addresses.into_values().collect();
        let others = members.nodes.iter().filter(|(id, _)| **id != link.own.id());
        addresses.extend(others.map(|(&id, member)| link.address_of(id, member)));
        let survey = Survey::of(link, addresses).await;
        link.require_current()?;
        survey.require_not_foreign(link, self.is_only_voter())?;

        let patience = link.session_timeout;
        let mut admitted = Err(String::new());
        if self.believes_to_lead()
            && let Ok(reply) = timeout(patience, self.lead(&link.own, LeaderRequest::Join)).await
        {
            admitted = admission(link, reply)?;
        }
        if admitted.is_err() {
            let fellows = survey.greeted().filter(|(from, _)| link.is_fellow(from));
            let leaders = fellows.filter_map(|(_, it)| it.leader_address.clone()).collect();
            admitted = ask_to_join(link, leaders, |from| link.is_fellow(from), &survey).await?;
        }
        Ok(match admitted {
            Ok(index) => timeout(patience, self.quorum.applied(index)).await.map_err(|_| {
                format!("for the leader to send the metadata to {}", link.own.address)
            }),
            Err(awaited) => Err(awaited),
        })
    }
}

/// What each address answered to a greeting.
struct Survey(BTreeMap<String, Result<Response, String>>);

impl Survey {
    async fn of(link: &Link, addresses: BTreeSet<String>) -> Survey {
        let answers = join_all(addresses.iter().map(|address| greet(link, address))).await;
        Survey(addresses.into_iter().zip(answers).collect())
    }

    fn greeted(&self) -> impl Iterator<Item = (&Origin, &Greeting)> {
        self.0.values().flatten().filter_map(|response| match &response.reply {
            Reply::Hello(greeting) => Some((&response.from, greeting)),
            _ => None,
        })
    }

    /// Fails if most of the other listed voters are of another cluster. One stray node does not
    /// keep a voter from starting, unless that voter is a cluster by itself and has no other peer.
    fn require_not_foreign(&self, link: &Link, alone: bool) -> Result<(), ControllerError> {
        let Some(own) = link.own.cluster else { return Ok(()) };
        let others = || link.contacts().iter().filter(|(node, _)| *node != link.own.node);
        let foreign = others().filter_map(|(_, address)| {
            let found = self.0.get(address)?.as_ref().ok()?.from.cluster?;
            (found != own).then_some((address, found))
        });
        let foreign: Vec<_> = foreign.collect();
        let friendless = !self.greeted().any(|(from, _)| link.is_fellow(from));
        match foreign.first() {
            Some(&(address, found))
                if friendless && (alone || foreign.len() * 2 > others().count()) =>
            {
                Err(ControllerError::ForeignCluster { own, address: address.clone(), found })
            }
            _ => Ok(()),
        }
    }

    /// Forms a cluster if that is for this node to do now.
    fn form(&self, link: &Link) -> Result<(ClusterId, Log), String> {
        let (own, listed) = (&link.own, link.listed());
        let mut voters = BTreeMap::new();
        for (node, address) in link.contacts() {
            let Some(Ok(Response { from, reply: Reply::Hello(greeting) })) = self.0.get(address)
            else {
                return Err(format!("for every listed voter, or a running cluster: {self}"));
            };
            if own.cluster.or(from.cluster).is_some() {
                return Err(format!(
                    "for a node that has the cluster's metadata, since log directories show that \
                     there is a cluster: {self}"
                ));
            } else if from.node != *node {
                return Err(format!("for node {node} at {address}, where node {} is", from.node));
            } else if greeting.listed != listed {
                return Err(format!("for node {node} at {address} to list the same voters"));
            }
            voters.insert(from.node, from);
        }
        match voters.values().next() {
            Some(first) if first.id() == own.id() => Ok(found(voters.into_values())),
            _ => Err(format!("for the voter with the lowest id to form the cluster: {self}")),
        }
    }
}

impl std::fmt::Display for Survey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let describe = |(address, answer): (&String, &Result<Response, String>)| match answer {
            Err(cause) => format!("{address} is unreachable ({cause})"),
            Ok(Response { from, .. }) => match from.cluster.zip(from.lineage) {
                Some((cluster, _)) => format!("{address} is node {} of {cluster}", from.node),
                None => format!("{address} is node {} with no metadata", from.node),
            },
        };
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}
