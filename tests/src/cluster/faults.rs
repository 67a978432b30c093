//! Pausing nodes, and cutting the links between them. Clients still reach a node that is cut off.
//!
//! A cut is between two processes, so a node that restarts is no longer cut off from those it calls.

use nix::sys::signal::Signal;

use super::Cluster;
use crate::proxy::{Flow, Proxy};
use crate::{Broker, wait_until};

impl Cluster {
    /// Stops a node's process where it stands.
    #[track_caller]
    pub fn pause(&mut self, id: i32) {
        self.away.insert(id);
        self[id].signal(Signal::SIGSTOP);
        let threads = format!("/proc/{}/task", self[id].pid());
        wait_until("every thread to stop", || {
            let mut threads = std::fs::read_dir(&threads).unwrap().flatten();
            threads.all(|thread| {
                let status = std::fs::read_to_string(thread.path().join("status"));
                status.is_ok_and(|status| status.contains("(stopped)"))
            })
        });
    }

    /// Lets a paused node go on.
    pub fn resume(&mut self, id: i32) {
        self[id].signal(Signal::SIGCONT);
        self.away.remove(&id);
    }

    /// Ends these nodes with SIGKILL, at the same moment.
    #[track_caller]
    pub fn kill_nodes(&mut self, ids: &[i32]) {
        ids.iter().for_each(|&id| self[id].signal(Signal::SIGKILL));
        for &id in ids {
            assert_eq!(self[id].wait().status.code(), None, "node {id} had ended by itself");
        }
    }

    /// Holds back all that one node sends to another, until the link is mended.
    #[track_caller]
    pub fn cut_one_way(&self, from: i32, to: i32) {
        self.proxy(to).hold(self[from].pid(), Flow::FromCaller);
        self.proxy(from).hold(self[to].pid(), Flow::ToCaller);
    }

    /// Holds back all that two nodes send each other.
    #[track_caller]
    pub fn cut(&self, one: i32, other: i32) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Delivers what was held between two nodes, and all that follows.
    #[track_caller]
    pub fn mend(&self, one: i32, other: i32) {
        self.proxy(one).release(|caller| caller == self[other].pid());
        self.proxy(other).release(|caller| caller == self[one].pid());
    }

    /// Mends every link, those of processes that have ended too.
    pub fn mend_all(&self) {
        self.proxies.iter().for_each(|proxy| proxy.release(|_| true));
    }

    /// Cuts a node off from all others.
    #[track_caller]
    pub fn isolate(&mut self, id: i32) {
        self.others(id).into_iter().for_each(|other| self.cut(id, other));
        self.away.insert(id);
    }

    /// Mends all of a node's links.
    #[track_caller]
    pub fn rejoin(&mut self, id: i32) {
        self.others(id).into_iter().for_each(|other| self.mend(id, other));
        self.away.remove(&id);
    }

    /// The start of the replies that a cut holds on their way from one node to another.
    #[track_caller]
    pub fn held_replies(&self, from: i32, to: i32) -> Vec<u8> {
        self.proxy(from).waiting_for(self[to].pid())
    }

    #[track_caller]
    fn proxy(&self, id: i32) -> &Proxy {
        self.proxies.get(id as usize - 1).expect("the cluster was built with `proxied`")
    }
}
