//! Enforcing tiers, with the BPF scheduler or, without it, with cgroup weights.
//!
//! Loading the scheduler takes seconds, so a thread of its own does all the work.

mod bpf;
mod cgroup_scan;
mod classifier;
mod fallback;
mod kernel;
mod layout;
mod load_error;
mod maps;
mod rcu;
mod retry;
mod supervisor;
mod takeover;
mod tree_watch;
mod weight_slots;

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::bail;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

pub use self::{classifier::ThreadClassifier, takeover::Takeover};
use self::{fallback::Fallback, maps::SharedMaps, supervisor::Supervisor, takeover::Signals};
use crate::{
    config::Mode,
    model::{
        counters::{ContainerCounters, CounterSource, Counters},
        thread::Tid,
        topology::Topology,
    },
    policy::enforcement::Enforcement,
    state::{Health, NodeHandle, SchedulerState},
    sys::cgroup,
};

/// How long a container's start waits for the scheduler's maps. It is a quarter of NRI's deadline.
const REGISTRATION_TIMEOUT: Duration = Duration::from_millis(500);

/// The values of `--scheduler`.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SchedulerMode {
    /// Load it where the kernel allows, and otherwise fall back on cgroup weights
    Auto,
    /// Exit if it cannot be loaded
    Required,
    /// Only answer NRI
    Off,
}

/// Something to enforce, and a sender that is dropped once it is in force.
type Update = (Enforcement, oneshot::Sender<()>);

/// The maps of whichever load of the scheduler is running, or `None` while none is.
type CurrentMaps = watch::Receiver<Option<Arc<SharedMaps>>>;

/// The daemon's end of the scheduler's thread.
pub struct Scheduler {
    /// This is `None` with `--scheduler off`.
    thread: Option<(mpsc::Sender<Update>, JoinHandle<()>)>,
    maps: CurrentMaps,
}

impl Scheduler {
    /// Starts loading the scheduler, and returns its first state. Later ones are sent to `node`.
    /// `takeover` is given while an earlier process still has the run folder. A plugin that is
    /// `configured` only to observe gives the kernel no scheduler until that changes.
    pub fn start(
        mode: SchedulerMode,
        configured: Mode,
        topology: Arc<Topology>,
        run_dir: Option<&Path>,
        node: NodeHandle,
        takeover: Option<Signals>,
    ) -> anyhow::Result<(Self, Health)> {
        let (publish_maps, maps) = watch::channel(None);
        if mode == SchedulerMode::Off {
            let health = Health::new(SchedulerState::Off, "--scheduler is off".into());
            return Ok((Self { thread: None, maps }, health));
        }
        let health = match kernel::check_support() {
            Ok(()) => Health::new(SchedulerState::Starting, "waiting for the runtime".into()),
            Err(why) if mode == SchedulerMode::Required => {
                bail!("--scheduler is required, but {why}")
            }
            Err(why) => Health::new(SchedulerState::Fallback, why),
        };
        let (updates, received) = mpsc::channel();
        let fallback = Fallback::new(Path::new(cgroup::ROOT), run_dir.map(Path::to_owned));
        let supervisor =
            Supervisor::new(topology, received, fallback, health.clone(), node, publish_maps);
        let defers_load = configured == Mode::Observe && mode == SchedulerMode::Auto;
        let run = move || supervisor.run(takeover, defers_load);
        let thread = thread::Builder::new().name("scheduler".into()).spawn(run)?;
        Ok((Self { thread: Some((updates, thread)), maps }, health))
    }

    /// Hands the thread something new to enforce. While the scheduler runs, this returns a future
    /// that ends once that is in force, or after a short time. Dropping the future cancels nothing.
    pub fn enforce(&self, enforcement: Enforcement) -> Option<impl Future<Output = ()> + use<>> {
        let (done, in_force) = oneshot::channel();
        self.thread.as_ref()?.0.send((enforcement, done)).ok()?;
        self.is_running().then_some(async { drop(timeout(REGISTRATION_TIMEOUT, in_force).await) })
    }

    /// Whether the BPF scheduler is attached.
    pub fn is_running(&self) -> bool {
        self.maps.borrow().is_some()
    }

    /// Returns a reader of the scheduler's counters, which goes on working after a reload.
    pub fn counters(&self) -> Arc<dyn CounterSource> {
        Arc::new(self.maps.clone())
    }

    /// Detaches the scheduler or undoes the fallback, and waits until that is done.
    pub fn stop(&mut self) {
        if let Some((updates, thread)) = self.thread.take() {
            drop(updates);
            let _ = thread.join();
        }
    }
}

/// The maps are cloned out of the channel, so that its lock is not held during a system call.
impl CounterSource for CurrentMaps {
    fn container(&self, id: &str) -> Option<ContainerCounters> {
        let maps = self.borrow().clone()?;
        maps.counters(id)
    }

    fn thread(&self, tid: Tid) -> Option<Counters> {
        let maps = self.borrow().clone()?;
        maps.thread_counters(tid)
    }
}
