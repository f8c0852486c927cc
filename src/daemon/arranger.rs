//! Keeping the threads of containers with a profile in their roles, on a thread of its own.

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use crate::{
    config::profile::Fitted,
    model::{
        container::ContainerId,
        cpuset::CpuSet,
        thread::{Thread, Tid},
    },
    policy::roles::{self, Candidate, Roles},
    scheduler::Probe,
    sys::{cgroup, pace::Pace, threads},
};

/// However many threads tenants start, this takes no more than 1% of a CPU.
const PACE: Pace =
    Pace { shortest: Duration::from_secs(1), longest: Duration::from_secs(30), share: 0.01 };
/// Over a shorter time, every thread looks either idle or flat out.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(300);

pub type AllRoles = Arc<HashMap<ContainerId, Roles>>;

#[derive(Clone, PartialEq)]
pub struct Order {
    pub id: ContainerId,
    pub cgroup: PathBuf,
    pub profile: Fitted,
    pub cores: Vec<CpuSet>,
}

pub struct Arranger {
    orders: mpsc::Sender<Vec<Order>>,
    last_orders: Vec<Order>,
    roles: watch::Receiver<AllRoles>,
}

impl Arranger {
    pub fn start(probe: watch::Receiver<Option<Arc<Probe>>>) -> io::Result<Self> {
        let (orders, received) = mpsc::channel();
        let (publish, roles) = watch::channel(AllRoles::default());
        thread::Builder::new()
            .name("arranger".into())
            .spawn(move || run(&received, &probe, &publish))?;
        Ok(Self { orders, last_orders: Vec::new(), roles })
    }

    pub fn order(&mut self, orders: Vec<Order>) {
        if orders != self.last_orders {
            let _ = self.orders.send(orders.clone());
            self.last_orders = orders;
        }
    }

    pub fn roles(&self) -> AllRoles {
        self.roles.borrow().clone()
    }
}

#[derive(Default)]
struct Watched {
    sampled: Option<Instant>,
    threads: Vec<Thread>,
    heats: HashMap<Tid, f64>,
    roles: Roles,
    /// What the loaded scheduler has.
    written: Roles,
}

fn run(
    received: &mpsc::Receiver<Vec<Order>>,
    probe: &watch::Receiver<Option<Arc<Probe>>>,
    publish: &watch::Sender<AllRoles>,
) {
    let (mut orders, mut pause) = (Vec::new(), Duration::MAX);
    let mut watched = HashMap::<ContainerId, Watched>::new();
    let mut last_probe: Option<Arc<Probe>> = None;
    loop {
        match received.recv_timeout(pause) {
            Ok(first) => orders = received.try_iter().last().unwrap_or(first),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
        let probe = probe.borrow().clone();
        if !probe.as_ref().zip(last_probe.as_ref()).is_some_and(|(a, b)| a.is_same_load(b)) {
            watched.values_mut().for_each(|container| container.written.clear());
        }
        pause = PACE.after(|| {
            for (_, mut dropped) in
                watched.extract_if(|id, _| !orders.iter().any(|order| order.id == *id))
            {
                dropped.roles.clear();
                dropped.write(probe.as_deref());
            }
            for order in &orders {
                let container = watched.entry(order.id.clone()).or_default();
                container.sample(order);
                container.assign(order);
                container.write(probe.as_deref());
            }
        });
        let roles = watched.iter().map(|(id, container)| (id.clone(), container.roles.clone()));
        publish.send_replace(Arc::new(roles.collect()));
        if orders.is_empty() {
            pause = Duration::MAX;
        }
        last_probe = probe;
    }
}

impl Watched {
    fn sample(&mut self, order: &Order) {
        let elapsed = self.sampled.map(|at| at.elapsed());
        if elapsed.is_some_and(|elapsed| elapsed < SHORTEST_SAMPLE) {
            return;
        }
        let threads = threads::in_cgroup(&cgroup::folder(&order.cgroup));
        let heat = |thread: &Thread| {
            let recent = thread.since(&self.threads);
            let now = (recent.ran_ns + recent.waited_ns) as f64 / elapsed?.as_nanos() as f64;
            let before = self.heats.get(&thread.tid).copied().unwrap_or(now);
            Some((thread.tid, f64::midpoint(before, now).min(1.0)))
        };
        self.heats = threads.iter().filter_map(heat).collect();
        (self.threads, self.sampled) = (threads, Some(Instant::now()));
    }

    fn assign(&mut self, order: &Order) {
        let heat = |tid| self.heats.get(&tid).copied().unwrap_or(0.0);
        let candidates: Vec<_> = (self.threads.iter())
            .map(|thread| Candidate { tid: thread.tid, name: &thread.name, heat: heat(thread.tid) })
            .collect();
        self.roles = roles::assign(
            &order.profile,
            &order.cores,
            &candidates,
            &self.roles,
            threads::affinity,
        );
    }

    /// Takes roles away first, so that no seat has two threads.
    fn write(&mut self, probe: Option<&Probe>) {
        let Some(probe) = probe else { return };
        for (tid, _) in self.written.extract_if(.., |tid, role| self.roles.get(tid) != Some(role)) {
            probe.set_role(tid, None);
        }
        for (&tid, role) in &self.roles {
            if !self.written.contains_key(&tid) && probe.set_role(tid, Some(role)) {
                self.written.insert(tid, role.clone());
            }
        }
    }
}
