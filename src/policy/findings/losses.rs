//! The time that a container lost, and whose doing that was.

use std::{collections::BTreeMap, fmt, iter::Sum, ops::Add};

use serde::{Deserialize, Serialize};

use super::{Estimate, NodeLoad, Usage, Window};

/// This many causes are named for each container, and the rest are summed.
const NAMED_CAUSES: usize = 3;

/// The two ways in which a thread loses time to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    /// It was runnable while the other had the CPU.
    pub wait_seconds: f64,
    /// It ran while the other ran on the same core.
    pub sibling_seconds: f64,
}

impl Times {
    /// Multiplies each time by its own factor.
    pub fn scaled(self, wait: f64, sibling: f64) -> Self {
        Self {
            wait_seconds: self.wait_seconds * wait,
            sibling_seconds: self.sibling_seconds * sibling,
        }
    }

    /// Returns the CPU time that both are worth, if a thread beside a busy sibling has this share
    /// of its speed.
    pub fn lost(self, sibling_speed: f64) -> f64 {
        self.wait_seconds + self.sibling_seconds * (1.0 - sibling_speed)
    }
}

impl Add for Times {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            wait_seconds: self.wait_seconds + other.wait_seconds,
            sibling_seconds: self.sibling_seconds + other.sibling_seconds,
        }
    }
}

impl Sum for Times {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// Whoever had a CPU, as the monitor knows them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Culprit {
    /// The container with this index among the node's.
    Container(usize),
    /// A systemd unit, or `kernel` for the root cgroup.
    System(String),
    Unknown,
}

/// What the kernel's tracepoints showed of one container. Its waits include throttling.
#[derive(Clone, Debug, Default)]
pub struct Traced {
    /// Its threads did this to each other.
    pub own: Times,
    /// It waited while a CPU that it could use had nothing to run.
    pub idle: Times,
    pub others: BTreeMap<Culprit, Times>,
}

impl Traced {
    /// Returns how long its threads were runnable but not running, for any reason.
    pub fn all_waits(&self) -> f64 {
        (self.own + self.idle + self.others.values().copied().sum()).wait_seconds
    }
}

/// Whoever caused a loss, as users are told.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "kind")]
pub enum Cause {
    Container {
        namespace: String,
        pod: String,
        container: String,
    },
    System {
        unit: String,
    },
    /// A container in a namespace that the reader may not see.
    Hidden,
    /// All the smaller causes, and those that could not be named.
    Others,
}

impl Cause {
    /// Whether this is a container in a namespace that `can_read` refuses.
    pub fn is_secret(&self, can_read: &dyn Fn(&str) -> bool) -> bool {
        matches!(self, Self::Container { namespace, .. } if !can_read(namespace))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Container { namespace, pod, container } => {
                write!(f, "{namespace}/{pod}/{container}")
            }
            Self::System { unit } => write!(f, "the system ({unit})"),
            Self::Hidden => f.write_str("a pod in another namespace"),
            Self::Others => f.write_str("others"),
        }
    }
}

/// The time that a container lost to one cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Charge {
    pub cause: Cause,
    #[serde(flatten)]
    pub times: Times,
    /// What those times are worth, in CPUs on average.
    pub lost_cpus: f64,
}

impl Charge {
    /// Whether it is worth a line or a series. Slighter ones come and go on any node.
    pub fn is_noticeable(&self) -> bool {
        self.lost_cpus >= 0.01
    }
}

/// What one container lost in a window. A time that was not measured is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Losses {
    /// Its threads waited this long for CPUs that others were using.
    pub wait_seconds: Option<f64>,
    /// Its threads ran this long beside others' threads.
    pub sibling_seconds: Option<f64>,
    /// Its limit, or its pod's, kept its threads from this much CPU time.
    pub limit_seconds: f64,
    /// What the waits and the siblings together are worth, in CPUs on average.
    pub lost_cpus: f64,
    /// That sum assumes that a thread beside a busy sibling has this share of its speed.
    pub assumed_sibling_speed: f64,
    /// The largest come first, and the sum of the rest comes last.
    pub causes: Vec<Charge>,
    /// What was not measured, and why.
    pub unmeasured: Option<String>,
    /// What enforcement would change, if the container is a victim.
    pub estimate: Option<Estimate>,
}

impl Losses {
    /// Works out the losses of a container that may run on this many CPUs.
    pub fn of(
        usage: &Usage,
        window: &Window,
        traced: Result<&Traced, &str>,
        cpus: usize,
        node: &NodeLoad,
    ) -> Self {
        let (activity, speed) = (&window.container, node.sibling_speed);
        // Ten threads that wait for one CPU have lost only that one.
        let room_in = |cpus: f64| (cpus * window.seconds - activity.cpu_seconds).max(0.0);
        // Nor could it have used more than its limit, had there been no one else.
        let room = room_in(usage.ceiling(node.mode).min(cpus as f64));
        let mut losses = Self { assumed_sibling_speed: speed, ..Self::default() };
        let held_back;
        match traced {
            Ok(traced) => {
                let (all, idle) = (traced.all_waits(), traced.idle.wait_seconds);
                held_back = window.held_back(all);
                // A throttled thread leaves its CPU idle if it can, so those waits are the limit's first.
                let kept = 1.0 - ((held_back - idle) / (all - idle).max(1e-9)).clamp(0.0, 1.0);
                let sum: Times = traced.others.values().copied().sum();
                let scale = kept.min(room / sum.wait_seconds.max(1e-9));
                // Samples are scaled up to the window, and may overshoot.
                let sibling_scale = (activity.cpu_seconds / sum.sibling_seconds.max(1e-9)).min(1.0);
                let sum = sum.scaled(scale, sibling_scale);
                losses.wait_seconds = Some(sum.wait_seconds);
                losses.sibling_seconds = Some(sum.sibling_seconds);
                let charges = traced.others.iter().map(|(culprit, times)| {
                    (node.name_of(culprit), times.scaled(scale, sibling_scale))
                });
                losses.causes = largest(charges.collect(), speed, window.seconds);
                if node.topology.smt_width() > 2 {
                    losses.sibling_seconds = None;
                    losses.unmeasured = Some("busy siblings, as cores have over two CPUs".into());
                }
            }
            Err(why) => {
                let all = window.all_waits();
                held_back = window.held_back(all.unwrap_or(0.0));
                losses.wait_seconds = all.map(|all| (all - held_back).clamp(0.0, room));
                let has_no_siblings = node.topology.smt_width() == 1;
                losses.sibling_seconds =
                    activity.beside_strangers_seconds.or(has_no_siblings.then_some(0.0));
                let missing = match (losses.wait_seconds, losses.sibling_seconds) {
                    (Some(_), Some(_)) => "causes",
                    (Some(_), None) => "busy siblings and causes",
                    (None, Some(_)) => "waits and causes",
                    (None, None) => "waits, busy siblings and causes",
                };
                losses.unmeasured = Some(format!("{missing}: {why}"));
            }
        }
        losses.limit_seconds = held_back.min(room_in(cpus as f64));
        losses.lost_cpus = losses.times().lost(speed) / window.seconds;
        losses
    }

    /// Returns what it lost to others, with 0 for what was not measured.
    pub fn times(&self) -> Times {
        Times {
            wait_seconds: self.wait_seconds.unwrap_or(0.0),
            sibling_seconds: self.sibling_seconds.unwrap_or(0.0),
        }
    }
}

fn largest(mut all: Vec<(Cause, Times)>, sibling_speed: f64, seconds: f64) -> Vec<Charge> {
    let size = |(cause, times): &(Cause, Times)| match cause {
        Cause::Others => -1.0,
        _ => times.lost(sibling_speed),
    };
    all.retain(|(_, times)| *times != Times::default());
    all.sort_by(|a, b| size(b).total_cmp(&size(a)));
    if all.len() > NAMED_CAUSES {
        let rest = all.drain(NAMED_CAUSES..).map(|(_, times)| times).sum();
        all.push((Cause::Others, rest));
    }
    let charge = |(cause, times): (Cause, Times)| Charge {
        cause,
        times,
        lost_cpus: times.lost(sibling_speed) / seconds,
    };
    all.into_iter().map(charge).collect()
}
