//! Enforcing tiers: the BPF scheduler or, without it, cgroup weights. A thread of its own does the
//! work, so that nothing slow stands between the runtime and its reply.

mod bpf;
mod fallback;
mod kernel;
mod layout;
mod probe;
mod supervisor;
pub mod survey;
mod tree_watch;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::bail;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

pub use self::probe::Probe;
use self::supervisor::Supervisor;
use crate::{
    config::FallbackMethod,
    model::word::words,
    model::{
        container::{ContainerId, Tier},
        cpuset::CpuSet,
        millicores::{Limit, Millicores},
        topology::Topology,
    },
};

/// A quarter of NRI's deadline.
const REGISTRATION_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SchedulerMode {
    /// Load it where the kernel allows, and otherwise fall back on cgroup weights
    Auto,
    /// Exit if it cannot be loaded
    Required,
    /// Only answer NRI
    Off,
}

/// All that is to be enforced.
#[derive(Clone, Debug)]
pub struct Policy {
    pub topology: Arc<Topology>,
    pub enforce: bool,
    /// Why not, where it is not for want of the runtime.
    pub observing: bool,
    pub fallback: FallbackMethod,
    pub system_request: Millicores,
    pub lent: CpuSet,
    pub reserved: CpuSet,
    pub containers: Vec<ContainerPolicy>,
}

#[derive(Clone, Debug)]
pub struct ContainerPolicy {
    pub id: ContainerId,
    /// Below the cgroup root. Its parent is the pod's.
    pub cgroup: Option<PathBuf>,
    /// Until then its cgroup holds only the runtime's set-up, which a low tier must not slow.
    pub has_started: bool,
    pub tier: Tier,
    pub request: Millicores,
    pub pod_request: Millicores,
    pub limit: Option<Limit>,
    pub owned: CpuSet,
    /// The CPUs next to its devices.
    pub near: CpuSet,
    pub sandboxed: bool,
    pub has_profile: bool,
    pub has_exclusive_threads: bool,
}

impl ContainerPolicy {
    /// Without a kubelet the parent can be `system.slice`, which must not be treated as a pod.
    pub fn pod_cgroup(&self) -> Option<&Path> {
        let parent = self.cgroup.as_ref()?.parent()?;
        parent.file_name()?.to_str()?.replace("kubepods", "").contains("pod").then_some(parent)
    }
}

words! {
    pub enum State {
        Off = "off",
        Starting = "starting",
        Running = "running",
        /// In the fallback, and about to load again.
        Recovering = "recovering",
        Fallback = "fallback",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    pub state: State,
    pub reason: String,
    pub loads: u32,
    pub ejections: u32,
    pub last_ejection: String,
}

impl Health {
    /// Running, or soon to be. A short gap is not worth updating every borrower's cpuset twice.
    pub fn is_expected(&self) -> bool {
        matches!(self.state, State::Starting | State::Running | State::Recovering)
    }

    pub fn never_loaded_and_cannot(&self) -> bool {
        self.state == State::Fallback && self.loads == 0
    }
}

type Order = (Policy, oneshot::Sender<()>);

pub struct Scheduler {
    worker: Option<(mpsc::Sender<Order>, JoinHandle<()>)>,
    health: watch::Receiver<Health>,
    probe: watch::Receiver<Option<Arc<Probe>>>,
}

impl Scheduler {
    pub fn start(
        demand: SchedulerMode,
        topology: Arc<Topology>,
        run_dir: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let (state, reason) = match demand {
            SchedulerMode::Off => (State::Off, "--scheduler is off".into()),
            _ => match kernel::check_support() {
                Ok(()) => (State::Starting, "waiting for the runtime".into()),
                Err(reason) if demand == SchedulerMode::Required => {
                    bail!("--scheduler is required, but {reason}")
                }
                Err(reason) => (State::Fallback, reason),
            },
        };
        let (health_sender, health) = watch::channel(Health {
            state,
            reason,
            loads: 0,
            ejections: 0,
            last_ejection: String::new(),
        });
        let (probe_sender, probe) = watch::channel(None);
        let mut worker = None;
        if demand != SchedulerMode::Off {
            let (orders, received) = mpsc::channel();
            let supervise = move || {
                Supervisor::new(topology, received, run_dir, health_sender, probe_sender).run()
            };
            worker =
                Some((orders, thread::Builder::new().name("scheduler".into()).spawn(supervise)?));
        }
        Ok(Self { worker, health, probe })
    }

    /// Builds the policy only if there is anything to enforce it.
    pub fn apply<P: FnOnce() -> Policy>(&self, policy: P) -> Applied {
        let (done, applied) = oneshot::channel();
        if let Some((orders, _)) = &self.worker {
            let _ = orders.send((policy(), done));
        }
        Applied((self.health.borrow().state == State::Running).then_some(applied))
    }

    pub fn subscribe(&self) -> watch::Receiver<Health> {
        self.health.clone()
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// It holds one while the scheduler runs.
    pub fn probe(&self) -> &watch::Receiver<Option<Arc<Probe>>> {
        &self.probe
    }

    /// Detaches the scheduler, or undoes the fallback.
    pub fn stop(self) {
        if let Some((orders, thread)) = self.worker {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// Lets a caller wait, briefly, for a policy to be in force.
pub struct Applied(Option<oneshot::Receiver<()>>);

impl Applied {
    pub async fn wait(self) {
        if let Some(applied) = self.0 {
            let _ = timeout(REGISTRATION_TIMEOUT, applied).await;
        }
    }
}

#[cfg(test)]
pub fn policy_for(pod: &str, id: &str, tier: Tier, request: u32) -> ContainerPolicy {
    ContainerPolicy {
        id: id.into(),
        cgroup: Some(format!("kubepods/{pod}/{id}").into()),
        has_started: true,
        tier,
        request: Millicores(request),
        pod_request: Millicores::ZERO,
        limit: None,
        owned: CpuSet::default(),
        near: CpuSet::default(),
        sandboxed: false,
        has_profile: false,
        has_exclusive_threads: false,
    }
}
