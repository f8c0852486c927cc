//! Estimating what a tier would win back for a container, and what that would cost its neighbours.
//!
//! The estimate applies the rules of docs/scheduler.md to the demand that was measured. It is about
//! CPU work alone, and knows nothing of caches or of what else the program waits for.

use serde::{Deserialize, Serialize};

use super::{Cause, Culprit, Times};
use crate::{
    config::Mode,
    model::{container::Tier, cpuset::CpuSet, millicores::Millicores, topology::Topology},
    policy::placement::PlacedContainer,
};

/// A stronger remedy is advised only if it makes the container this many times as fast as a milder.
const WORTH_MORE: f64 = 1.1;
/// A smaller gain is not worth a change.
const WORTHWHILE: f64 = 0.05;
/// Demand this far above a whole number of CPUs does not ask for another core.
const SPARE: f64 = 0.15;

/// What one container used and wanted, in CPUs.
pub struct Usage<'a> {
    pub placed: &'a PlacedContainer,
    pub used: f64,
    pub wanted: f64,
}

impl Usage<'_> {
    /// Returns its tier.
    pub fn tier(&self) -> Tier {
        self.placed.resolved.settings.tier
    }

    /// Returns its request in CPUs.
    pub fn request(&self) -> f64 {
        in_cpus(self.placed.resolved.container.request)
    }

    /// Returns how many CPUs its limit allows. An owner may use all of its own.
    pub fn ceiling(&self, mode: Mode) -> f64 {
        let limit = self.placed.resolved.container.limit;
        let owned = if mode == Mode::Observe { 0.0 } else { self.owned() };
        limit.map_or(f64::INFINITY, |limit| in_cpus(limit.rate).max(owned))
    }

    fn owned(&self) -> f64 {
        self.placed.assignment.owned.len() as f64
    }
}

/// Converts an amount to CPUs.
pub fn in_cpus(amount: Millicores) -> f64 {
    f64::from(amount.0) / 1000.0
}

/// Everyone's use of the node in one window, and what the plugin can enforce there.
pub struct NodeLoad<'a> {
    pub topology: &'a Topology,
    /// There is one for each container on the node, in the order that [`Culprit`] counts by.
    pub containers: Vec<Usage<'a>>,
    /// How many CPUs the tasks outside containers used.
    pub system_used: f64,
    pub system_request: Millicores,
    pub reserved: &'a CpuSet,
    pub mode: Mode,
    /// Without the scheduler, enforcement means cpusets and cgroup weights.
    pub has_scheduler: bool,
    /// A thread beside a busy sibling is assumed to have this share of its speed.
    pub sibling_speed: f64,
}

/// The mildest settings that would help a container most, and their likely effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Estimate {
    pub tier: Tier,
    /// The request that it needs for its cores, if its own is too small.
    pub request_millicores: Option<u32>,
    /// How much more work it would do, where 1 means twice as much.
    pub gain: f64,
    pub neighbours_lose_cpus: f64,
}

impl Estimate {
    /// Whether the gain is large enough to change anything for.
    pub fn is_worthwhile(&self) -> bool {
        self.gain >= WORTHWHILE
    }
}

/// A container that loses time to others. Its times are for one second, and so count CPUs.
pub struct Victim<'a> {
    pub usage: &'a Usage<'a>,
    pub lost: Times,
    /// The part of `lost` that is due to tasks outside containers.
    pub lost_to_system: Times,
    /// How many of its threads ran beside another of its own.
    pub beside_own: f64,
}

/// Settings to try, with the number of cores that they would own.
struct Remedy {
    tier: Tier,
    cores: usize,
    request: Option<Millicores>,
}

impl NodeLoad<'_> {
    /// Names a culprit for users.
    pub fn name_of(&self, culprit: &Culprit) -> Cause {
        match culprit {
            Culprit::Container(index) => self.containers.get(*index).map_or(Cause::Others, |it| {
                let container = &it.placed.resolved.container;
                Cause::Container {
                    namespace: container.pod.namespace.clone(),
                    pod: container.pod.name.clone(),
                    container: container.name.clone(),
                }
            }),
            Culprit::System(unit) => Cause::System { unit: unit.clone() },
            Culprit::Unknown => Cause::Others,
        }
    }

    /// Compares the container's present settings, the tier `high` and cores of its own.
    pub fn estimate(&self, victim: &Victim) -> Estimate {
        let (tier, owned) = (victim.usage.tier(), &victim.usage.placed.assignment.owned);
        let cores = self.topology.cores().iter().filter(|it| it.cpus.overlaps(owned)).count();
        let mut best = match self.mode {
            Mode::Observe => self.effect(victim, &Remedy { tier, cores, request: None }),
            _ => Estimate { tier, request_millicores: None, gain: 0.0, neighbours_lose_cpus: 0.0 },
        };
        let high = Remedy { tier: Tier::High, cores: 0, request: None };
        let stronger = [
            Some(high).filter(|_| tier > Tier::High && self.has_scheduler),
            Some(self.own_cores(victim)).filter(|it| it.cores > cores && self.mode != Mode::Tiers),
        ];
        for estimate in stronger.iter().flatten().map(|remedy| self.effect(victim, remedy)) {
            if 1.0 + estimate.gain > (1.0 + best.gain) * WORTH_MORE {
                best = estimate;
            }
        }
        best
    }

    fn neighbours<'a>(&'a self, victim: &'a Victim) -> impl Iterator<Item = &'a Usage<'a>> {
        self.containers.iter().filter(|it| !std::ptr::eq(it.placed, victim.usage.placed))
    }

    /// Asks for a core for each CPU of demand, as far as the node has them.
    fn own_cores(&self, victim: &Victim) -> Remedy {
        let owned = self.neighbours(victim).map(|it| &it.placed.assignment.owned);
        let taken = CpuSet::union(owned.chain([self.reserved]));
        let free = self.topology.cores().iter().filter(|core| !core.cpus.overlaps(&taken)).count();
        let demand = victim.usage.used + victim.lost.wait_seconds;
        let cores = ((demand - SPARE).ceil().max(1.0) as usize).min(free);

        let (width, request) = (self.topology.smt_width(), victim.usage.request());
        let cpus = (cores * width) as f64;
        let promised = self.neighbours(victim).filter(|it| !it.tier().is_below_normal());
        let pool_needs: f64 = promised.map(|it| it.request().max(it.owned())).sum();
        let pool_has_room = self.topology.cpus().len() as f64 - cpus >= pool_needs;
        let gets_soft_core = request >= 1.0 && request > cpus - width as f64 && pool_has_room;
        let suffices = request >= cpus || gets_soft_core;
        let request = (!suffices).then_some(Millicores(cpus as u32 * 1000));
        Remedy { tier: Tier::Critical, cores, request }
    }

    /// Returns the share of each request that the scheduler would honour. Requests that do not fit
    /// in the shared pool shrink together, whether they are being used or not.
    fn honoured(&self, victim: &Victim, remedy: &Remedy) -> f64 {
        let owned = (remedy.cores * self.topology.smt_width()) as f64;
        let own = (remedy.request.map_or(victim.usage.request(), in_cpus) - owned).max(0.0);
        let promised = self.neighbours(victim).filter(|it| !it.tier().is_below_normal());
        let others: f64 = promised.map(|it| (it.request() - it.owned()).max(0.0)).sum();
        let all_owned = owned + self.neighbours(victim).map(Usage::owned).sum::<f64>();
        let pool = self.topology.cpus().len() as f64 - all_owned;
        (pool / (own + others + in_cpus(self.system_request)).max(1e-9)).clamp(0.0, 1.0)
    }

    /// Returns how many CPUs the neighbours and the system would keep.
    fn kept_against(&self, victim: &Victim, remedy: &Remedy) -> f64 {
        let honoured = self.honoured(victim, remedy);
        let keeps = |other: Tier, used: f64, wanted: f64, request: f64| match other {
            _ if other.is_below_normal() => 0.0,
            _ if other <= remedy.tier || !self.has_scheduler => used,
            _ => wanted.min(request * honoured),
        };
        let of_neighbour =
            |it: &Usage| keeps(it.tier(), it.used, it.wanted, it.request()).max(it.owned());
        let (used, request) = (self.system_used, in_cpus(self.system_request));
        self.neighbours(victim).map(of_neighbour).sum::<f64>()
            + keeps(Tier::Normal, used, used, request)
    }

    /// Returns how many CPUs the victim would run on.
    fn cpus_under(&self, victim: &Victim, remedy: &Remedy, kept: f64) -> f64 {
        let (usage, all) = (victim.usage, self.topology.cpus().len() as f64);
        // Neither cpusets nor pods' weights hold back a system daemon.
        let beyond_help = if self.has_scheduler { 0.0 } else { victim.lost_to_system.wait_seconds };
        // A limit has to rise with the request.
        let limit = usage.placed.resolved.container.limit.map(|limit| limit.rate);
        let limit = limit.map(|limit| limit.max(remedy.request.unwrap_or(limit)));
        let demand =
            (usage.used + victim.lost.wait_seconds - beyond_help).min(limit.map_or(all, in_cpus));

        let mut assured = (remedy.cores * self.topology.smt_width()) as f64;
        if self.has_scheduler {
            assured += (usage.request() - assured).max(0.0) * self.honoured(victim, remedy);
        } else if let Some(request) = remedy.request.map(in_cpus) {
            // The default scheduler evens out the weight on each CPU, whoever owns it.
            let busy = self.neighbours(victim).filter(|it| !it.tier().is_below_normal());
            let others: f64 = busy.map(|it| it.wanted.min(it.request())).sum();
            assured = assured.max((all - self.system_used) * request / (request + others));
        }
        demand.min(assured.max(all - kept)).max(usage.used)
    }

    fn effect(&self, victim: &Victim, remedy: &Remedy) -> Estimate {
        let (all, cores) = (self.topology.cpus().len() as f64, remedy.cores as f64);
        let owned = cores * self.topology.smt_width() as f64;
        let kept = self.kept_against(victim, remedy);
        let gets = self.cpus_under(victim, remedy, kept);

        // Its threads leave their cores' other CPUs idle, unless they have nowhere else to go.
        let idle_owned =
            (all - kept - gets).max(owned - gets).min(owned - gets.min(cores)).max(0.0);
        let others_now = self.neighbours(victim).map(|it| it.used).sum::<f64>() + self.system_used;
        let others_then = others_now.min(all - gets - idle_owned).max(0.0);

        let beside_now = victim.lost.sibling_seconds + victim.beside_own;
        // Each CPU that is left idle can be the sibling of one of its threads.
        let crowded = (gets - (all - gets - others_then)).clamp(0.0, gets);
        let beside_then = match self.has_scheduler {
            _ if self.topology.smt_width() == 1 => 0.0,
            true => crowded,
            false if remedy.cores > 0 => crowded.max(victim.lost_to_system.sibling_seconds),
            // Weights do not decide which threads share a core.
            false => crowded.max(beside_now * gets / victim.usage.used.max(1e-9)).min(gets),
        };
        let work = |cpus: f64, beside: f64| cpus - beside.min(cpus) * (1.0 - self.sibling_speed);
        let now = work(victim.usage.used, beside_now).max(1e-3);
        Estimate {
            tier: remedy.tier,
            request_millicores: remedy.request.map(|request| request.0),
            gain: (work(gets, beside_then) / now - 1.0).max(0.0),
            neighbours_lose_cpus: others_now - others_then,
        }
    }
}
