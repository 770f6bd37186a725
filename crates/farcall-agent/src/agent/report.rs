//! Collects what each part is doing into a [`Status`].

use std::cmp::Reverse;
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_link::Plugin;
use farcall_proto::WorkerId;

use super::Agent;
use crate::message::routes;
use crate::net::Peer;
use crate::status::{Activity, ClientStatus, LinkStatus, Status, StreamState, StreamStatus};

/// Snapshots, actors, clients, and calls and streams of each kind, that a status lists.
const MOST_LISTED: usize = 1000;
/// Characters that it keeps of a function's name.
const LONGEST_NAME: usize = 200;

impl Agent {
    /// How this worker is joined to another.
    pub fn link_status(&self, id: WorkerId) -> LinkStatus {
        let peer = self.network.peer(id);
        let channels = routes::channels_with(&self.local, &peer).iter().map(|channel| channel.name().to_owned());
        let (channels, backlog) = (channels.collect(), peer.outbox.backlog());
        LinkStatus { peer: peer.name(), transport: peer.transport(), channels, backlog }
    }

    /// What this worker is doing.
    pub fn status(&self) -> Status {
        let [running, queued] = self.scheduler.requests(MOST_LISTED).map(|calls| self.describe(calls));
        let links = self.members().into_iter().map(|card| self.link_status(card.id));
        let (actors_owned, actors) = self.actors.status(MOST_LISTED);
        Status {
            pid: process::id(),
            missing: self.members.missing(),
            in_shutdown: self.leaving.awaits_group(),
            links: links.filter(|link| link.transport.is_some()).collect(),
            clients: self.clients(),
            running,
            queued,
            outgoing: self.describe(self.caller.activities(MOST_LISTED)),
            streams: self.streams(),
            streams_written: self.callee.writers.count(),
            actors,
            actors_owned,
            unanswered: self.callee.unanswered(),
            refs: self.references.counts(),
            contexts: self.contexts.count(),
            passes: self.passes.count(),
            snapshots: self.snapshots.status(MOST_LISTED),
            pooled: self.local.pool.cached() + self.snapshots.regions.spare(),
        }
    }

    fn clients(&self) -> Vec<ClientStatus> {
        let describe = |peer: &Arc<Peer>| {
            let (host, backlog) = (peer.card()?.hostname.clone(), peer.outbox.backlog());
            Some(ClientStatus { name: peer.name(), host, transport: peer.transport(), backlog })
        };
        self.network.live_clients().iter().filter_map(describe).take(MOST_LISTED).collect()
    }

    fn streams(&self) -> Vec<StreamStatus> {
        let written = self.callee.writers.list(MOST_LISTED).into_iter().map(|written| {
            let state = if written.is_held_back { StreamState::HeldBack } else { StreamState::Writing };
            StreamStatus { call: self.name(written.activity), state, items: written.items, unread: 0 }
        });
        let read = self.caller.streams(MOST_LISTED).into_iter().map(|(call, (items, unread))| StreamStatus {
            call: self.name(call),
            state: StreamState::Reading,
            items,
            unread,
        });
        let mut streams: Vec<StreamStatus> = written.chain(read).collect();
        streams.sort_by_key(|stream| Reverse(stream.call.age));
        streams
    }

    fn describe(&self, mut calls: Vec<Activity<Instant>>) -> Vec<Activity<Duration, String>> {
        calls.sort_by_key(|call| call.age);
        calls.into_iter().map(|call| self.name(call)).collect()
    }

    fn name(&self, call: Activity<Instant>) -> Activity<Duration, String> {
        Activity {
            function: call.function.chars().take(LONGEST_NAME).collect(),
            peer: self.network.peer(call.peer).name(),
            age: call.age.elapsed(),
        }
    }
}
