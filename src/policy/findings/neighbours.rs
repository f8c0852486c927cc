//! Deciding whether a container is a victim of its neighbours, and wording what it can do.

use super::{
    Cause, Culprit, Estimate, Evidence, Finding, FindingKind, Times, Traced, estimate::Victim,
};
use crate::{
    config::Mode,
    model::{container::Tier, millicores::Millicores},
};

/// A neighbour is the greedier if its demand for each requested CPU is this many times as large.
const GREEDIER: f64 = 1.25;

impl Evidence<'_> {
    /// Busy containers on a full node all wait for each other, and raising them all helps none. So
    /// one that wants more than it requests is a victim only of those that are less entitled.
    pub(super) fn is_victim(&self) -> bool {
        let (own, speed) = (self.usage, self.node.sibling_speed);
        if own.tier().is_below_normal() || self.is_small(self.losses.lost_cpus) {
            return false;
        }
        let greed = |it: &super::Usage| it.wanted / it.request().max(0.001);
        let is_less_entitled = |culprit: &Culprit| match culprit {
            Culprit::Container(index) => self.node.containers.get(*index).is_some_and(|other| {
                other.tier() > own.tier() || greed(other) > greed(own) * GREEDIER
            }),
            Culprit::System(_) => true,
            Culprit::Unknown => false,
        };
        let is_mostly_theirs = |traced: &Traced| {
            let named = traced.others.iter().filter(|(culprit, _)| **culprit != Culprit::Unknown);
            let sign = |culprit| if is_less_entitled(culprit) { 1.0 } else { -1.0 };
            named.map(|(culprit, times)| sign(culprit) * times.lost(speed)).sum::<f64>() > 0.0
        };
        own.tier() < Tier::Normal
            || own.placed.resolved.container.has_gpu()
            || !self.exceeds_request(own.wanted)
            || self.traced.is_some_and(is_mostly_theirs)
    }

    /// Returns what enforcement would do for a victim. That takes knowing who its causes are.
    pub fn estimate(&self) -> Option<Estimate> {
        let traced = self.traced.filter(|_| self.is_victim())?;
        let each_second = 1.0 / self.window.seconds;
        let lost = self.losses.times().scaled(each_second, each_second);
        let all: Times = traced.others.values().copied().sum();
        let of_system = traced.others.iter().filter(|(who, _)| matches!(who, Culprit::System(_)));
        let of_system: Times = of_system.map(|(_, times)| *times).sum();
        Some(self.node.estimate(&Victim {
            usage: self.usage,
            lost,
            lost_to_system: of_system.scaled(
                lost.wait_seconds / all.wait_seconds.max(1e-9),
                lost.sibling_seconds / all.sibling_seconds.max(1e-9),
            ),
            beside_own: traced.own.sibling_seconds * each_second,
        }))
    }

    /// Returns a victim's findings, each with the CPUs that it stands for.
    pub(super) fn neighbours(&self) -> Vec<(f64, Finding)> {
        if !self.is_victim() {
            return Vec::new();
        }
        let (times, seconds) = (self.losses.times(), self.window.seconds);
        let waiting = times.wait_seconds / seconds;
        let slowed = self.losses.lost_cpus - waiting;
        let mut found = Vec::new();
        if !self.is_small(waiting) || waiting >= slowed {
            let evidence = format!("it waits for {waiting:.2} CPUs that others are using");
            let finding = self.blame(FindingKind::Waiting, evidence, |it| it.wait_seconds);
            found.push((waiting, finding));
        }
        if !self.is_small(slowed) || slowed > waiting {
            let share = times.sibling_seconds / self.window.container.cpu_seconds.max(1e-9);
            let evidence =
                format!("it shares a core with others {:.0}% of the time", share.min(1.0) * 100.0);
            let finding = self.blame(FindingKind::BusySiblings, evidence, |it| it.sibling_seconds);
            found.push((slowed, finding));
        }
        found
    }

    fn blame(&self, kind: FindingKind, mut evidence: String, time: fn(&Times) -> f64) -> Finding {
        let all = self.traced.iter().flat_map(|traced| &traced.others);
        let total: f64 = all.clone().map(|(_, times)| time(times)).sum();
        let named = all.filter(|(culprit, _)| **culprit != Culprit::Unknown);
        let worst = named.max_by(|a, b| time(a.1).total_cmp(&time(b.1)));
        let cause = worst.map(|(culprit, times)| {
            let (cause, share) = (self.node.name_of(culprit), time(times) / total.max(1e-9));
            evidence += &format!("; the largest cause is {cause}, with {:.0}%", share * 100.0);
            cause
        });
        Finding { kind, evidence, fix: self.advice(cause.as_ref()), cause }
    }

    fn advice(&self, cause: Option<&Cause>) -> String {
        let Some(estimate) = self.estimate() else {
            return "give it a higher tier than its neighbours, with tier.temper.nri.io".into();
        };
        if !estimate.is_worthwhile() {
            let remedy = match cause {
                Some(Cause::System { .. }) => "bound that unit with CPUQuota= or AllowedCPUs=",
                _ => "request more CPU, lower its neighbours' tiers, or give it a node with room",
            };
            return format!("no tier would win much back on this node; {remedy}");
        }
        let limit = self.usage.placed.resolved.container.limit;
        let resize = |cpu: u32| match limit {
            Some(limit) if limit.rate.0 < cpu => {
                format!("request and limit cpu: {}", Millicores(cpu))
            }
            _ => format!("request cpu: {}", Millicores(cpu)),
        };
        let steps = [
            (estimate.tier != self.usage.tier())
                .then(|| format!("set tier.temper.nri.io: {}", estimate.tier)),
            estimate.request_millicores.map(resize),
            (self.node.mode == Mode::Observe).then(|| "put the node in mode full".into()),
        ];
        let steps = steps.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let assumption = match self.node.topology.smt_width() {
            1 => String::new(),
            _ => format!(
                ", assuming {:.0}% speed beside a busy sibling",
                self.node.sibling_speed * 100.0
            ),
        };
        format!(
            "{steps}; it would do about {:.0}% more work{assumption}, and its neighbours would lose {:.1} CPUs",
            estimate.gain * 100.0,
            estimate.neighbours_lose_cpus
        )
    }
}
