//! Answering the admin socket.

use std::time::Instant;

use super::Daemon;
use crate::{
    api::NodeStatus,
    monitor::{Query, Snapshot},
};

impl Daemon {
    pub(super) async fn serve(&mut self, query: Query) {
        match query {
            Query::Snapshot(answer) => drop(answer.send(self.snapshot())),
            Query::Farewell(answer) => drop(answer.send(self.begins_to_leave().await)),
            Query::Trial(trial, answer) => {
                let now = Instant::now();
                let result = self.guarded(|roster| Some(roster.try_profile(&trial, now)));
                self.publish();
                let result = result.unwrap_or(Err("an internal error".into()));
                let _ = answer.send(result.map(|()| self.backlog().is_empty()));
            }
        }
    }

    fn snapshot(&self) -> Snapshot {
        let node = NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            ready: self.not_ready.is_none(),
            runtime: self.runtime.clone(),
            problems: self.not_ready.iter().chain(self.problems.values()).cloned().collect(),
            mode: self.roster.regime().mode,
            mode_reason: self.roster.regime().reason.clone(),
            safe_mode: self.roster.regime().safe,
            repairs: self.roster.repairs(),
            settled: self.is_settled(),
            scheduler: self.scheduler.health(),
            pools: self.roster.pools(),
        };
        Snapshot {
            node,
            topology: self.roster.topology().clone(),
            profiles: self.roster.config().profiles.clone(),
            containers: self.roster.containers(),
            roles: self.arranger.roles(),
            probe: self.scheduler.probe().borrow().clone(),
        }
    }
}
